"""The plainest FastAPI routes that serve a payload from memory and echo a body, on uvicorn at its quickest."""

import socket

import uvicorn
from fastapi import FastAPI, Request, Response

from benchmarks.download import KEYS, SIZE
from benchmarks.harness import payload, target

PAYLOADS = {(target(number), 1, "cuda_ptx"): payload(number, SIZE) for number in range(KEYS)}
app = FastAPI()


@app.get("/v1/kernels/{name}/{version}/{format}/payload")
async def download(name: str, version: int, format: str):
    return Response(PAYLOADS[name, version, format], media_type="application/octet-stream")


@app.post("/v1/kernels/{name}/{version}/launch")
async def echo(request: Request):
    return Response(await request.body(), media_type="application/msgpack")


listener = socket.create_server(("127.0.0.1", 0))
listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
options = {"log_level": "warning", "access_log": False, "proxy_headers": False, "server_header": False}
uvicorn.Server(uvicorn.Config(app, loop="uvloop", http="httptools", **options)).run([listener])
