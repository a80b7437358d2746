from common.runtime import process

process.run("decode_worker.service")
