"""A client made from inference.proto alone. It needs grpcio and grpcio-tools, and not Splitfill.

python examples/grpc_from_proto.py TEXT [GRPC_ADDRESS]
"""

import sys
from pathlib import Path

import grpc

sys.path.append(str(Path(__file__).resolve().parent.parent / "proto" / "splitfill" / "v1"))
messages, services = grpc.protos_and_services("inference.proto")

if __name__ == "__main__":
    request = messages.ScoreRequest(
        prompts=[messages.Prompt(text=sys.argv[1])], options=messages.ScoreOptions(rank=True), return_text=True
    )
    address = sys.argv[2] if len(sys.argv) > 2 else "127.0.0.1:8001"
    # gRPC would send even loopback traffic to a proxy that the environment names.
    is_local = address.startswith(("127.", "localhost:", "[::1]"))
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", int(not is_local))]) as channel:
        for reply in services.InferenceStub(channel).Score(request):
            for span in (part.prompt for part in reply.parts if part.HasField("prompt")):
                for logprob, rank, text in zip(span.logprobs, span.ranks, span.texts, strict=True):
                    print(f"{logprob:10.5f} {rank:6} {text!r}")
