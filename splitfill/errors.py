"""The errors that users see, with the gRPC and HTTP status of each."""


class SplitfillError(Exception):
    grpc_status = "INTERNAL"
    http_status = 500
    # OpenAI's name for it, where clients look for one.
    code: str | None = None


class InvalidRequestError(SplitfillError, ValueError):
    """The request cannot succeed as it is."""

    grpc_status = "INVALID_ARGUMENT"
    http_status = 400


class ContextLengthError(InvalidRequestError):
    """Clients such as LiteLLM know it by its code, and by the words that `of` puts first."""

    code = "context_length_exceeded"

    @classmethod
    def of(cls, limit: int, cause: str) -> "ContextLengthError":
        return cls(f"This model's maximum context length is {limit} tokens. {cause}")


class AuthenticationError(SplitfillError):
    """The server wants an API key, and got none or another."""

    grpc_status = "UNAUTHENTICATED"
    http_status = 401


class NotFoundError(SplitfillError):
    """The request names a model or an adapter that is not served."""

    grpc_status = "NOT_FOUND"
    http_status = 404


class AbortedError(SplitfillError):
    """An abort ended the request before its prompt was scored."""

    grpc_status = "ABORTED"
    http_status = 409


class StalledError(SplitfillError):
    """The client stopped sending its request. Only HTTP has this, and the next."""

    http_status = 408


class TooLargeError(SplitfillError):
    http_status = 413


class OverloadedError(SplitfillError):
    """The server's queue is full. Try again later."""

    grpc_status = "RESOURCE_EXHAUSTED"
    http_status = 429


class UnavailableError(SplitfillError):
    """The server cannot be reached, is stopping, or has no worker for the request."""

    grpc_status = "UNAVAILABLE"
    http_status = 503


class DeadlineExceededError(SplitfillError, TimeoutError):
    grpc_status = "DEADLINE_EXCEEDED"
    http_status = 504


class StartupError(SplitfillError):
    """The server cannot start with these settings."""
