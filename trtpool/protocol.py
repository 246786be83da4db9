"""The messages between clients, supervisor and workers. Each is a msgpack array led by its kind.

A *layout* is `Layout.wire`. A *block* is [segment, offset, nbytes] in shared memory.
A *payload* is a block, or the bytes themselves; over TCP, None stands for the next frame.
"""

from typing import Any, Final

VERSION: Final = 1

Message = tuple[Any, ...]
Block = tuple[int, int, int]

# From a client
HELLO: Final = 0  # version
SUBMIT: Final = 1  # id, model, layout, payload, block for the result or None, time-out or None, priority
CANCEL: Final = 2  # id, whether it timed out
STATUS: Final = 3  # id
RELOAD: Final = 4  # id

# From a client, and passed on to every worker
SEGMENT: Final = 5  # segment; its descriptor comes with the message
DROP: Final = 6  # segment

# To a client. Every id gets exactly one DONE, ANSWER or FAILED, and only that frees its blocks.
WELCOME: Final = 7  # first segment number, limit on jobs in flight, on bytes in flight, on bytes per job
MODELS: Final = 8  # [ModelSpec]; follows WELCOME (empty while they load), and again whenever they change
DONE: Final = 9  # id, layout, and None (it is in the block), bytes, or [[rows, bytes]] for a split job
ANSWER: Final = 10  # id, value
FAILED: Final = 11  # id, error class, text; with id None, the connection is over
PING: Final = 12

# Between the supervisor and a child process
READY: Final = 13  # what the child reports
BROKEN: Final = 14  # error class, text
STOP: Final = 15

# A batch, on the PUSH socket of one of a worker's slots:
#     model, [[layout, payload, block or None, first row, rows]]
# Its outcome, on the sink:
#     worker, slot, Timing, [[layout, None or bytes] or [None, [error class, text]]]

INLINE_BYTES: Final = 16 << 10
"""Up to this size, tensors travel inside their message."""
MAX_HEADER_BYTES: Final = 256 << 10
MAX_SEGMENTS: Final = 1024
MAX_PRIORITY: Final = 100
PING_SECONDS: Final = 2.0

UNTRUSTED: Final = {"max_array_len": 8, "max_map_len": 0, "max_ext_len": 0, "max_str_len": 1024}
"""Unpacker limits for what clients send."""
