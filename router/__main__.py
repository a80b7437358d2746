from common import process

process.run("router.service", serves_before_ready=True)
