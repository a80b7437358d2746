"""A decode worker, as a service."""

from common.cache.pages import PageAllocator
from common.engine.engine import Engine, ModelThread
from common.engine.staging import StagingReader
from common.net.intake import Intake
from common.net.links import listening, new_server
from common.protocol.jobs import Lease
from common.protocol.messages import Fragment, KvFrame
from common.runtime.process import Lifecycle
from common.runtime.worker import Worker
from decode_worker.burst import Burst
from decode_worker.canvas_runner import CanvasRunner
from decode_worker.reservation import ModelTraits
from decode_worker.runner import DecodeRunner, Results
from decode_worker.scheduler import DecodeScheduler
from decode_worker.step import Step
from splitfill._internal import cluster_pb2_grpc as services
from splitfill.settings import Assignment


async def serve(assignment: Assignment, lifecycle: Lifecycle) -> None:
    thread = ModelThread()
    engine = await thread.call(lambda: Engine(assignment, decodes=True))
    denoiser = engine.denoiser
    runner = CanvasRunner(engine, denoiser) if denoiser else DecodeRunner(engine)
    worker: Worker[Step, Results] = Worker(lambda: engine.progress, lifecycle, assignment.settings.drain_timeout)
    pages = PageAllocator(engine.usable_pages, engine.identity.page_tokens)
    block_tokens = denoiser.schedule.canvas_length if denoiser else None
    traits = ModelTraits(len(engine.pool.layers), engine.pool.row_bytes, engine.identity.prefill_tokens, block_tokens)
    shares_cores = engine.kernels.device.type == "cpu" and assignment.local_count > 1
    awaits = Burst(worker.wake).awaits if shares_cores else lambda _: False
    scheduler = DecodeScheduler(pages, traits, worker.emit, worker.congested, awaits)

    def receive(item: Fragment | KvFrame) -> None:
        scheduler.receive(item)
        worker.wake()

    def fail(lease: Lease, message: str) -> None:
        scheduler.fail(lease, message)
        worker.wake()

    maps = engine.kernels.shares_memory and assignment.settings.kv_transport == "auto"
    server = new_server()
    services.add_WorkerServicer_to_server(worker, server)
    services.add_IntakeServicer_to_server(
        Intake(receive, fail, StagingReader(engine.kernels) if maps else None), server
    )
    async with listening(server, assignment.address):
        await worker.run(
            scheduler, engine.identity, lambda step: thread.step(lambda: runner.launch(step)), engine.overlap
        )
