"""Clients of the gRPC API: `Client` blocks, `AsyncClient` has the same methods as coroutines."""

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from os import PathLike, fspath
from typing import Any, Literal, Self, TypedDict, Unpack

import grpc

from splitfill import _messages
from splitfill._channels import client_tls, open_async_channel, open_channel
from splitfill._tensors import NamedTensors, WeightPieces
from splitfill.errors import InvalidRequestError, SplitfillError, UnavailableError
from splitfill.options import Document, Prompt, Sampling, ScoreOptions, TokenIds
from splitfill.results import (
    ContinuationScores,
    DocumentScores,
    Generation,
    LabelScores,
    ModelInfo,
    RankedDocument,
    Scores,
)
from splitfill.v1 import inference_pb2 as pb
from splitfill.v1.inference_pb2_grpc import InferenceStub, TrainingStub

DEFAULT_ADDRESS = "127.0.0.1:8001"
PauseMode = Literal["abort", "wait", "keep", "recompute"]
Folder = str | PathLike[str]


class PromptArguments(TypedDict, total=False):
    add_special_tokens: bool  # default: True
    cache_salt: str  # only requests with the same salt share cached prefixes
    model: str | None  # a LoRA adapter's name; default: the model itself


class ScoreArguments(PromptArguments, total=False):
    return_text: bool  # default: True if a prompt is text


class GenerateArguments(PromptArguments, total=False):
    prompt_scores: ScoreOptions | None
    output_scores: ScoreOptions | None
    skip_special_tokens: bool  # default: True
    return_text: bool  # default: True


class DocumentArguments(PromptArguments, total=False):
    window: int | None  # the tokens that the model reads at once; default: its context
    stride: int | None  # the tokens that each later window scores; default: window
    bos: bool  # score the first token too, after BOS or, failing that, EOS
    per_token: bool  # default: totals only
    top_k: int  # needs per_token
    top_texts: bool  # a name for each of the top ids
    head: int | None  # only this many tokens of each document count; default: all


class RerankArguments(TypedDict, total=False):
    top_n: int | None  # default: all
    method: Literal["yes_no", "query_likelihood"]  # default: yes_no
    instruction: str | None  # default: the template's
    max_tokens_per_doc: int | None  # default: as many as fit
    max_tokens_per_query: int | None  # default: half of the context
    cache_salt: str
    model: str | None


class Client:
    """`timeout` is the deadline of each call, in seconds. One client serves any number of threads.

    `tls` trusts the usual authorities; `tls_ca`, a PEM file, turns TLS on and trusts those in it.
    """

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        timeout: float | None = None,
        api_key: str | None = None,
        tls: bool = False,
        tls_ca: str | None = None,
    ) -> None:
        self._address, self._timeout = _checked_address(address), timeout
        self._channel = open_channel(address, api_key, client_tls(tls, tls_ca))
        self._stub, self._training = InferenceStub(self._channel), TrainingStub(self._channel)

    def score(self, prompt: Prompt, options: ScoreOptions | None = None, **arguments: Unpack[ScoreArguments]) -> Scores:
        return self.score_batch([prompt], options, **arguments)[0]

    def score_batch(
        self, prompts: Sequence[Prompt], options: ScoreOptions | None = None, **arguments: Unpack[ScoreArguments]
    ) -> list[Scores]:
        request = _score_request(prompts, options, arguments)
        return _messages.prompt_scores(request, self._parts(request))

    def generate(
        self, prompt: Prompt, sampling: Sampling | None = None, **arguments: Unpack[GenerateArguments]
    ) -> Generation:
        return self.generate_batch([prompt], sampling, **arguments)[0]

    def generate_batch(
        self, prompts: Sequence[Prompt], sampling: Sampling | None = None, **arguments: Unpack[GenerateArguments]
    ) -> list[Generation]:
        request = _generate_request(prompts, sampling, arguments)
        return _messages.fold(request, self._parts(request))

    def stream(
        self, prompt: Prompt, sampling: Sampling | None = None, **arguments: Unpack[GenerateArguments]
    ) -> Iterator[Generation]:
        """Yields what is new as it arrives. Closing the iterator cancels the request."""
        request = _generate_request([prompt], sampling, arguments)
        with _calling(self._stub.Generate(request, timeout=self._timeout), self._address) as replies:
            for reply in replies:
                yield replace(_messages.fold(request, reply.parts)[0], request_id=reply.request_id)

    def score_continuations(
        self, context: Prompt, continuations: Sequence[Prompt], **arguments: Unpack[PromptArguments]
    ) -> list[ContinuationScores]:
        """Scores each continuation after the context, which is computed once."""
        request = _messages.items_request(context, continuations, **arguments)
        return _messages.continuation_scores(self._all(self._stub.ScoreItems, request))

    def score_labels(
        self,
        context: Prompt,
        items: Sequence[Prompt],
        label_ids: TokenIds | Sequence[TokenIds],
        **arguments: Unpack[PromptArguments],
    ) -> list[LabelScores]:
        """Scores the labels, one list for all or one for each item, as the token after the context and the item."""
        request = _messages.items_request(context, items, label_ids, **arguments)
        return _messages.label_scores(self._all(self._stub.ScoreItems, request))

    def score_document(self, document: Document, **arguments: Unpack[DocumentArguments]) -> DocumentScores:
        """Scores a text of any length in windows, the assistant's turns of a conversation, or a completion."""
        return _only(self.score_documents([document], **arguments))

    def score_documents(
        self, documents: Sequence[Document], **arguments: Unpack[DocumentArguments]
    ) -> list[DocumentScores]:
        """A bad document does not raise: its result has an `error`."""
        request, errors = _messages.documents_request(documents, **arguments)
        return _messages.document_scores(request, errors, self._all(self._stub.ScoreDocuments, request))

    def rerank(
        self, query: str, documents: Sequence[str], **arguments: Unpack[RerankArguments]
    ) -> list[RankedDocument]:
        """Best first. The query is computed once."""
        request = _messages.rerank_request(query, documents, **arguments)
        with _translated(self._address):
            return _messages.ranked_documents(self._stub.Rerank(request, timeout=self._timeout))

    def flush_cache(self) -> None:
        with _translated(self._address):
            self._stub.FlushCache(pb.FlushCacheRequest(), timeout=self._timeout)

    def describe(self) -> ModelInfo:
        with _translated(self._address):
            return _model_info(self._stub.Describe(pb.DescribeRequest(), timeout=self._timeout))

    def update_weights(self, named_tensors: NamedTensors | Folder, version: str | int = "") -> str:
        """Sends tensors by their names in the checkpoint, or names a folder on the router's machine.

        Those that are left out stay as they are. Returns the version, once the whole cluster serves it.
        """
        if isinstance(named_tensors, str | PathLike):
            request = pb.LoadWeightsRequest(folder=fspath(named_tensors), version=str(version))
            return str(self._change(self._training.LoadWeights, request).version)
        with WeightPieces(named_tensors, str(version)) as pieces:
            return str(self._change(self._training.UpdateWeights, pieces).version)

    def pause(self, mode: PauseMode = "abort") -> None:
        """New requests wait for `resume`. Open ones end now, finish first, or freeze and keep or recompute their KV."""
        self._change(self._training.Pause, pb.PauseRequest(mode=mode))

    def resume(self) -> None:
        self._change(self._training.Resume, pb.ResumeRequest())

    def abort(self, request_id: str | None = None) -> None:
        """Ends that request, or all, with the tokens that they have."""
        self._change(self._training.Abort, pb.AbortRequest(request_ids=[] if request_id is None else [request_id]))

    def load_adapter(self, name: str, folder: Folder) -> None:
        """From a PEFT folder on the router's machine. It replaces an adapter of that name."""
        self._change(self._training.LoadAdapter, pb.LoadAdapterRequest(name=name, folder=fspath(folder)))

    def unload_adapter(self, name: str) -> None:
        self._change(self._training.UnloadAdapter, pb.UnloadAdapterRequest(name=name))

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _change(self, method: Any, request: object) -> Any:
        with _translated(self._address):
            return method(request, timeout=self._timeout)

    def _parts(self, request: pb.GenerateRequest) -> list[pb.Part]:
        return [part for reply in self._all(self._stub.Generate, request) for part in reply.parts]

    def _all(self, method: Any, request: object) -> list[Any]:
        with _calling(method(request, timeout=self._timeout), self._address) as replies:
            return list(replies)


class AsyncClient:
    """Create it in the event loop that will use it. Cancelling a task cancels its request."""

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        timeout: float | None = None,
        api_key: str | None = None,
        tls: bool = False,
        tls_ca: str | None = None,
    ) -> None:
        self._address, self._timeout = _checked_address(address), timeout
        self._channel = open_async_channel(address, api_key, client_tls(tls, tls_ca))
        self._stub, self._training = InferenceStub(self._channel), TrainingStub(self._channel)

    async def score(
        self, prompt: Prompt, options: ScoreOptions | None = None, **arguments: Unpack[ScoreArguments]
    ) -> Scores:
        return (await self.score_batch([prompt], options, **arguments))[0]

    async def score_batch(
        self, prompts: Sequence[Prompt], options: ScoreOptions | None = None, **arguments: Unpack[ScoreArguments]
    ) -> list[Scores]:
        request = _score_request(prompts, options, arguments)
        return _messages.prompt_scores(request, await self._parts(request))

    async def generate(
        self, prompt: Prompt, sampling: Sampling | None = None, **arguments: Unpack[GenerateArguments]
    ) -> Generation:
        return (await self.generate_batch([prompt], sampling, **arguments))[0]

    async def generate_batch(
        self, prompts: Sequence[Prompt], sampling: Sampling | None = None, **arguments: Unpack[GenerateArguments]
    ) -> list[Generation]:
        request = _generate_request(prompts, sampling, arguments)
        return _messages.fold(request, await self._parts(request))

    async def stream(
        self, prompt: Prompt, sampling: Sampling | None = None, **arguments: Unpack[GenerateArguments]
    ) -> AsyncIterator[Generation]:
        request = _generate_request([prompt], sampling, arguments)
        with _calling(self._stub.Generate(request, timeout=self._timeout), self._address) as replies:
            async for reply in replies:
                yield replace(_messages.fold(request, reply.parts)[0], request_id=reply.request_id)

    async def score_continuations(
        self, context: Prompt, continuations: Sequence[Prompt], **arguments: Unpack[PromptArguments]
    ) -> list[ContinuationScores]:
        request = _messages.items_request(context, continuations, **arguments)
        return _messages.continuation_scores(await self._all(self._stub.ScoreItems, request))

    async def score_labels(
        self,
        context: Prompt,
        items: Sequence[Prompt],
        label_ids: TokenIds | Sequence[TokenIds],
        **arguments: Unpack[PromptArguments],
    ) -> list[LabelScores]:
        request = _messages.items_request(context, items, label_ids, **arguments)
        return _messages.label_scores(await self._all(self._stub.ScoreItems, request))

    async def score_document(self, document: Document, **arguments: Unpack[DocumentArguments]) -> DocumentScores:
        return _only(await self.score_documents([document], **arguments))

    async def score_documents(
        self, documents: Sequence[Document], **arguments: Unpack[DocumentArguments]
    ) -> list[DocumentScores]:
        request, errors = _messages.documents_request(documents, **arguments)
        return _messages.document_scores(request, errors, await self._all(self._stub.ScoreDocuments, request))

    async def rerank(
        self, query: str, documents: Sequence[str], **arguments: Unpack[RerankArguments]
    ) -> list[RankedDocument]:
        request = _messages.rerank_request(query, documents, **arguments)
        with _translated(self._address):
            return _messages.ranked_documents(await self._stub.Rerank(request, timeout=self._timeout))

    async def flush_cache(self) -> None:
        with _translated(self._address):
            await self._stub.FlushCache(pb.FlushCacheRequest(), timeout=self._timeout)

    async def describe(self) -> ModelInfo:
        with _translated(self._address):
            return _model_info(await self._stub.Describe(pb.DescribeRequest(), timeout=self._timeout))

    async def update_weights(self, named_tensors: NamedTensors | Folder, version: str | int = "") -> str:
        if isinstance(named_tensors, str | PathLike):
            request = pb.LoadWeightsRequest(folder=fspath(named_tensors), version=str(version))
            return str((await self._change(self._training.LoadWeights, request)).version)
        with WeightPieces(named_tensors, str(version)) as pieces:
            return str((await self._change(self._training.UpdateWeights, pieces)).version)

    async def pause(self, mode: PauseMode = "abort") -> None:
        await self._change(self._training.Pause, pb.PauseRequest(mode=mode))

    async def resume(self) -> None:
        await self._change(self._training.Resume, pb.ResumeRequest())

    async def abort(self, request_id: str | None = None) -> None:
        await self._change(
            self._training.Abort, pb.AbortRequest(request_ids=[] if request_id is None else [request_id])
        )

    async def load_adapter(self, name: str, folder: Folder) -> None:
        await self._change(self._training.LoadAdapter, pb.LoadAdapterRequest(name=name, folder=fspath(folder)))

    async def unload_adapter(self, name: str) -> None:
        await self._change(self._training.UnloadAdapter, pb.UnloadAdapterRequest(name=name))

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _change(self, method: Any, request: object) -> Any:
        with _translated(self._address):
            return await method(request, timeout=self._timeout)

    async def _parts(self, request: pb.GenerateRequest) -> list[pb.Part]:
        return [part for reply in await self._all(self._stub.Generate, request) for part in reply.parts]

    async def _all(self, method: Any, request: object) -> list[Any]:
        with _calling(method(request, timeout=self._timeout), self._address) as replies:
            return [reply async for reply in replies]


def _checked_address(address: str) -> str:
    if address.startswith(("http://", "https://", "grpc://", "grpcs://")):
        raise InvalidRequestError(f"{address} is a URL. Give the server's gRPC port, as in {DEFAULT_ADDRESS}.")
    return address


def _score_request(
    prompts: Sequence[Prompt], options: ScoreOptions | None, arguments: ScoreArguments
) -> pb.GenerateRequest:
    prompts = _messages.batch(prompts)
    arguments = {"return_text": any(isinstance(prompt, str) for prompt in prompts), **arguments}
    # Nothing is sampled, so the checkpoint's temperature must not become that of tempered scores.
    sampling = Sampling(max_tokens=0, temperature=1)
    return _messages.generate_request(prompts, sampling, options or ScoreOptions(), None, **arguments)


def _generate_request(
    prompts: Sequence[Prompt], sampling: Sampling | None, arguments: GenerateArguments
) -> pb.GenerateRequest:
    return _messages.generate_request(prompts, sampling or Sampling(), **arguments)


def _only(results: list[DocumentScores]) -> DocumentScores:
    if results[0].error:
        raise InvalidRequestError(results[0].error)
    return results[0]


def _model_info(info: pb.ModelInfo) -> ModelInfo:
    return ModelInfo(info.name, info.max_model_len, info.vocab_size, info.has_tokenizer, tuple(info.adapters))


@contextmanager
def _calling(call: Any, address: str) -> Iterator[Any]:
    try:
        with _translated(address):
            yield call
    finally:
        call.cancel()


@contextmanager
def _translated(address: str) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        kinds = {kind.grpc_status: kind for kind in SplitfillError.__subclasses__() if "grpc_status" in vars(kind)}
        if error.code() is grpc.StatusCode.RESOURCE_EXHAUSTED and "larger than max" in (error.details() or ""):
            raise InvalidRequestError("The request is over 64 MiB. Split it into several.") from None
        if "http1.x server" in (error.details() or ""):
            raise UnavailableError(f"{address} is an HTTP port. Give the server's --grpc-port.") from None
        where = f"Splitfill at {address}: " if error.code() is grpc.StatusCode.UNAVAILABLE else ""
        raise kinds.get(error.code().name, SplitfillError)(f"{where}{error.details()}") from None
