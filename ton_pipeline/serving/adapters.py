"""An export that is only a PEFT adapter, and how it finds its base model again."""

import hashlib
import shutil
from pathlib import Path

import torch
from huggingface_hub import cached_assets_path, snapshot_download
from safetensors import SafetensorError, safe_open

from ton_pipeline.errors import TonError
from ton_pipeline.hashing import digest
from ton_pipeline.models.loading import ModelSource, check_weights, is_adapter
from ton_pipeline.models.pinned_facts import hub_files
from ton_pipeline.results.report.private_paths import name_only
from ton_pipeline.runtime.store.files import read_json, write_json
from ton_pipeline.serving.settings import Base

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"


def describe_base(source: ModelSource, checkpoint: str) -> Base:
    """Refuses a checkpoint that is more than an adapter for the base model as it is published."""
    if reason := _why_no_adapter(source, checkpoint):
        raise TonError(f"--adapter: {reason}. Export the whole model, without that flag.")
    params = source.params
    return Base(
        name=name_only(params.model),
        commit=params.commit,
        precision=params.precision,
        rank=read_json(source.saved(checkpoint) / CONFIG)["r"],
        sample=_sample_hash(source.folder),
    )


def _why_no_adapter(source: ModelSource, checkpoint: str) -> str | None:
    if checkpoint == "base":
        return "this arm changes no weights"
    saved = source.checkpoints[checkpoint]
    if not is_adapter(saved.folder):
        return "this arm has `tuning.method: full`, which changes the weights themselves"
    if saved.rounded:
        return "this arm has `tuning.bits: 4`, so its adapter fits only the weights as they were rounded"
    if saved.own_tower:
        return "this arm has `tuning.vision: true`, and vLLM would leave out the vision tower's part of the adapter"
    if saved.has_token_rows:
        return "this arm also trained the embeddings of the think tags, which are no part of its adapter"
    return None


def save_adapter(source: ModelSource, checkpoint: str, base: Base, folder: Path) -> None:
    saved = source.saved(checkpoint)
    folder.mkdir()
    shutil.copyfile(saved / WEIGHTS, folder / WEIGHTS)
    names = {"base_model_name_or_path": base.name, "revision": base.commit}
    write_json(folder / CONFIG, read_json(saved / CONFIG) | names)
    if not base.commit:
        write_json(_place_file(base), str(source.folder.resolve()))


def base_folder(export: Path, base: Base | None, given: Path | None, *, trust: bool) -> Path:
    """The folder with the whole weights: the export's own, or those that its adapter goes on."""
    if base is None:
        if given:
            raise TonError(f"{export} is a whole model, and takes no base model. Leave `--base` out.")
        return export
    _check_adapter(export)
    folder = given or (_downloaded(base, trust=trust) if base.commit else _last_place(base))
    check_weights(folder, f"The base model {folder}")
    if _sample_hash(folder) != base.sample:
        raise TonError(
            f"{folder} has other weights than `{base.name}`, which this adapter was made for. "
            "Name that model's folder in `--base`."
        )
    return folder


def _check_adapter(export: Path) -> None:
    try:
        with safe_open(export / WEIGHTS, "pt"):
            damaged = None if read_json(export / CONFIG) else CONFIG
    except (FileNotFoundError, SafetensorError):
        damaged = WEIGHTS
    if damaged:
        raise TonError(f"The export {export} has a missing or damaged file, {damaged}. Copy or export it again.")


def _downloaded(base: Base, *, trust: bool) -> Path:
    files = hub_files(weights=True, remote_code=trust)
    try:
        return Path(snapshot_download(base.name, revision=base.commit, allow_patterns=files))
    except Exception as error:  # the client raises its own, its HTTP library's and built-in errors
        cause = str(error).strip().partition("\n")[0]
        raise TonError(
            f"The Hugging Face Hub did not give `{base.name}`, which this adapter goes on: {cause}\n"
            "Check the connection, or name a folder with that model in `--base`."
        ) from error


def _last_place(base: Base) -> Path:
    if (place := read_json(_place_file(base))) and Path(place).is_dir():
        return Path(place)
    raise TonError(f"This adapter goes on the model `{base.name}`. Name that model's folder in `--base`.")


def _place_file(base: Base) -> Path:
    """An export is handed round and holds no path. So the machine that wrote it remembers where its base model is."""
    return Path(cached_assets_path("ton-pipeline", "base-models"), f"{base.sample}.json")


def _sample_hash(model: Path) -> str:
    """A hash of the first row of each matrix. It tells a model from its fine-tunes without reading gigabytes."""
    rows = {}
    for file in model.glob("*.safetensors"):
        with safe_open(file, "pt") as weights:
            for name in weights.keys():  # noqa: SIM118 (it is not iterable)
                if len((tensor := weights.get_slice(name)).get_shape()) == 2:
                    rows[name] = hashlib.sha256(tensor[:1].to(torch.float32).numpy().tobytes()).hexdigest()
    return digest(sorted(rows.items()))
