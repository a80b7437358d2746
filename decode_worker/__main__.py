from common import process

process.run("decode_worker.service")
