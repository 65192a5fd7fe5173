"""The secret of every cluster that the tests start."""

from baton.rpc.membership import Membership

SECRET = "of-the-tests-own-clusters"
MEMBER = Membership(SECRET)
