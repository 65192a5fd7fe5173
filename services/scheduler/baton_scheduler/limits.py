"""The most that one request may hold. Each is checked before the work that it bounds."""

MAX_REQUEST_BYTES = 16 * 2**20

MAX_STOPS = 64
MAX_STOP_CHARS = 1024
MAX_LISTED_TOKENS = 1024  # in `stop_token_ids`, and in `logit_bias`
MAX_RESUMED_TOKENS = 2**20  # of all choices together
MAX_RESUMED_HELD_CHARS = 2**17  # of an unfinished call, which the event loop reads again if it proves malformed

MAX_MESSAGES = 8192
MAX_TOOL_CALLS = 8192  # in all messages together
MAX_TOOLS = 512
MAX_NAME_CHARS = 128  # of a tool

# Text is refused unread beyond this many characters for each token of the context. Prose has about four.
MAX_CHARS_PER_TOKEN = 32
MIN_CHAR_LIMIT = 65_536
MAX_RENDERED_CHARS = 2 * MAX_REQUEST_BYTES  # of what a chat template writes
MAX_RENDER_S = 5  # of CPU time

MAX_JSON_DEPTH = 64  # of one schema, of one call's arguments, and of the template's variables
MAX_JSON_VALUES = 2**17  # in a response format, and in all the JSON of a chat together
MAX_SCHEMA_CHARS = 2**19  # of a response format, and of all tools together
MAX_REGEX_CHARS = 2**14
MAX_ALTERNATIVES = 10_000
MAX_COMPILE_S = 0.5  # of CPU time

MAX_STALL_S = 60  # in which a client takes none of what waits for it
