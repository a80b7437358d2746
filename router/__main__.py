from common import process

process.run("router.service")
