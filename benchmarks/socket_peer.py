"""The floor for a large remote launch: take in the bytes, send half as many back, and do nothing else."""

import socket

from benchmarks.harness import LARGE

with socket.create_server(("127.0.0.1", 0)) as listener:
    print(listener.getsockname()[1], flush=True)
    client, data = listener.accept()[0], memoryview(bytearray(8 * LARGE))
    while client.recv_into(data, 0, socket.MSG_WAITALL):
        client.sendall(data[4 * LARGE :])
