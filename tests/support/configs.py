"""A --config file that a test rewrites under a running scheduler."""

import yaml

from tests.support.standins import wait_until


class ConfigFile:
    """Each tenant gets a file with the key `NAME-secret`, unless it names its own files."""

    def __init__(self, folder, **content):
        self.path = folder / "baton.yaml"
        self.write(**content)

    def write(self, *, tenants=None, **content):
        for name, terms in (tenants or {}).items():
            if "key_files" not in terms:
                (self.path.parent / f"{name}.key").write_text(f"{name}-secret\n")
            content.setdefault("tenants", {})[name] = {"key_files": [f"{name}.key"]} | terms
        self.path.write_text(yaml.safe_dump({"version": 1} | content))

    def put_in_force(self, fleet, **content):
        reloads = fleet.status().config_reloads
        self.write(**content)
        fleet.reload()
        wait_until(lambda: fleet.status().config_reloads > reloads)
