"""The keys that say where work runs. None of them is part of a store key."""

from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import Field, field_validator

from ton_pipeline.runtime.experiment.section import Count, Positive, Section

Tracker = Literal["comet_ml", "mlflow", "swanlab", "tensorboard", "trackio", "wandb"]


class Execution(Section):
    backend: Literal["local", "ray"] = "local"
    """`ray` sends generation to Ray Data and training to Ray Train, over a shared file system."""
    address: str | None = None
    """The Ray cluster, as `host:port` or `auto`. Without it, one is started on this machine."""
    devices: Annotated[int, Field(ge=1, le=1024)] = 1
    """GPUs that train one model together, or processes on a CPU. Under Ray, also the workers that generate."""
    strategy: Literal["ddp", "fsdp"] = "ddp"
    """`fsdp` shards weights and optimizer over the devices. It is for full tuning."""
    checkpoint_seconds: Annotated[float, Field(ge=0)] = 300
    """How often training saves a point to resume from. Left at 300, it grows to 20 times what a save takes."""


class Vllm(Section):
    python: str | None = None
    """The interpreter of another environment that has vLLM."""
    tensor_parallel: Count = 1
    """GPUs that one engine spans."""
    gpu_memory: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The engine's share of each GPU. By default 0.9, and beside a trainer what that leaves between its steps."""


class Server(Section):
    url: str | None = None
    """An OpenAI-compatible server, such as `http://127.0.0.1:8000/v1`."""
    api_key_env: str | None = None
    """The name of the environment variable that holds the key."""
    concurrency: Annotated[int, Field(ge=1, le=1024)] = 32
    """The most requests in flight."""
    timeout: Positive = 600
    """Seconds to wait for one reply."""
    retries: Annotated[int, Field(ge=0)] = 5
    """Further tries after a time-out, a lost connection, or the status 408, 429 or 5xx."""

    @field_validator("api_key_env", mode="before")
    @classmethod
    def _is_a_name(cls, name: object) -> object:
        if name is not None and not (isinstance(name, str) and name.isidentifier() and name.isupper()):
            raise ValueError("give the variable's name in capitals, such as `API_KEY`, and never the key itself.")
        return name

    @field_validator("url")
    @classmethod
    def _holds_no_secret(cls, url: str | None) -> str | None:
        parts = urlsplit(url or "http://host")
        if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc or parts.query:
            raise ValueError(
                "expected `http(s)://host:port/v1`, with no password or query. Use `api_key_env` for a key."
            )
        return url and url.rstrip("/")


class Placement(Section):
    execution: Execution = Execution()
    vllm: Vllm = Vllm()
    server: Server = Server()
    report_to: list[Tracker] = []
    """Trackers that also get the training curves. Install each one's package."""
