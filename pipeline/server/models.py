"""Load and unload model versions according to models.config, as TF Serving does."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf
from grpc import StatusCode
from tensorflow_serving.apis import get_model_metadata_pb2, get_model_status_pb2

from pipeline.errors import UserError
from pipeline.runs.layout import EXPORT_MARKER
from pipeline.runtime import files
from pipeline.runtime.console import say
from pipeline.serving.exports import Export
from pipeline.serving.requests import WARMUP, read_warmup

MAX_ERROR_CHARS = 1000  # TensorFlow's messages are long, and the cause is at the end


class RequestError(Exception):
    """An error to return to the client, with its gRPC status code."""

    def __init__(self, message: str, code: StatusCode = StatusCode.INVALID_ARGUMENT) -> None:
        super().__init__(message)
        self.code = code


class Servable:
    """A loaded and warmed-up version. Its Session closes once no request refers to it."""

    def __init__(self, name: str, number: int, folder: str) -> None:
        self.number, self.export = number, Export(folder)
        self.spec = {"name": name, "version": {"value": number}}
        self.signatures = self.export.loaded[1].signature_def
        self._inputs = {
            signature: {name: tf.as_dtype(tensor.dtype) for name, tensor in each.inputs.items()}
            for signature, each in self.signatures.items()
        }
        with self.export.on_disk() as local:
            for signature, inputs in read_warmup(f"{local}/{WARMUP}"):
                self.run(signature, inputs)

    def inputs_of(self, signature: str) -> dict[str, tf.DType]:
        if signature not in self._inputs or signature.startswith("__"):
            message = f'Serving signature name: "{signature}" not found in signature def'
            raise RequestError(message, StatusCode.FAILED_PRECONDITION)
        return self._inputs[signature]

    def run(self, signature: str, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        if missing := self.inputs_of(signature).keys() - inputs.keys():
            raise RequestError(
                f"input size does not match signature. Missing: {', '.join(sorted(missing))}"
            )
        try:
            return self.export.run(signature, inputs)
        except (ValueError, tf.errors.InvalidArgumentError) as error:
            raise RequestError(getattr(error, "message", str(error))[-MAX_ERROR_CHARS:]) from None
        except tf.errors.OpError as error:
            raise RequestError(error.message[-MAX_ERROR_CHARS:], StatusCode.INTERNAL) from None

    def metadata(self) -> Any:
        reply = get_model_metadata_pb2.GetModelMetadataResponse(model_spec=self.spec)
        signatures = get_model_metadata_pb2.SignatureDefMap(signature_def=self.signatures)
        reply.metadata["signature_def"].Pack(signatures)
        return reply


@dataclass
class LoadedVersions:
    """One model's versions. The dicts are copied on write, so requests need no lock."""

    loaded: dict[int, Servable] = field(default_factory=dict)
    labels: dict[str, int] = field(default_factory=dict)
    states: dict[int, tuple[str, str]] = field(default_factory=dict)  # (state, error message)

    def unload(self, numbers: Iterable[int]) -> None:
        gone = set(numbers)
        self.loaded = {number: each for number, each in self.loaded.items() if number not in gone}
        self.states = self.states | dict.fromkeys(gone, ("END", ""))


class Models:
    """The server's models, by name."""

    def __init__(self) -> None:
        self.by_name: dict[str, LoadedVersions] = {}
        self.config: Any = None  # the last `ModelServerConfig` that was accepted

    def accept(self, config: Any) -> None:
        """Adopt a `ModelServerConfig`, unless it moves a label to a version that is not loaded."""
        for model in config.model_config_list.config:
            known = self.by_name.get(model.name, LoadedVersions())
            for label, number in model.version_labels.items():
                if known.labels.get(label, number) != number and number not in known.loaded:
                    raise UserError(
                        f"models.config is rejected: it moves the label {label} to version "
                        f"{number} of {model.name}, which is not loaded"
                    )
        self.config = config
        models = config.model_config_list.config
        self.by_name = {
            model.name: self.by_name.get(model.name, LoadedVersions()) for model in models
        }
        for model in models:
            self.by_name[model.name].labels = dict(model.version_labels)

    def follow(self) -> None:
        """Load and unload versions to match the config, always keeping one available."""
        for model in self.config.model_config_list.config:
            versions, wanted = self.by_name[model.name], _wanted_versions(model)
            ready = wanted & versions.loaded.keys()
            # Unload first to save memory, but keep the newest until a replacement is ready.
            unwanted = sorted(versions.loaded.keys() - wanted)
            versions.unload(unwanted if ready else unwanted[:-1])
            for number in sorted(wanted - ready, reverse=True):
                _, error = versions.states.get(number, ("", ""))
                if not error:  # a failed load is not retried
                    self.load(model.name, number, f"{model.base_path}/{number}")
            if wanted & versions.loaded.keys():
                versions.unload(versions.loaded.keys() - wanted)

    def load(self, name: str, number: int, folder: str) -> None:
        versions = self.by_name.setdefault(name, LoadedVersions())
        versions.states = versions.states | {number: ("LOADING", "")}
        try:
            versions.loaded = versions.loaded | {number: Servable(name, number, folder)}
        except Exception as error:  # a damaged export must not stop the other versions
            versions.states = versions.states | {number: ("END", str(error) or "failed")}
            say("serve", f"cannot load version {number} of {name}: {error}")
        else:
            versions.states = versions.states | {number: ("AVAILABLE", "")}
            say("serve", f"loaded version {number} of {name}")

    def find(self, name: str, number: int | None, label: str | None) -> Servable:
        """Return the version with this label or number, or by default the latest."""
        versions = self.by_name.get(name, LoadedVersions())
        while True:
            labels, loaded = versions.labels, versions.loaded
            if labels is versions.labels:  # otherwise a reload came between the two reads
                break
        if label and label not in labels:
            raise RequestError(f"Unrecognized servable version label: {label}")
        number = labels[label] if label else number
        servable = loaded.get(max(loaded, default=0) if number is None else number)
        if servable is None:
            asked = f"Latest({name})" if number is None else f"Specific({name}, {number})"
            raise RequestError(f"Servable not found for request: {asked}", StatusCode.NOT_FOUND)
        return servable

    def status(self, name: str, number: int | None, label: str | None) -> Any:
        number = self.find(name, None, label).number if label else number
        states = self.by_name.get(name, LoadedVersions()).states
        numbers = [each for each in sorted(states, reverse=True) if number in (None, each)]
        if not numbers:
            asked = "any versions" if number is None else f"version {number}"
            raise RequestError(f"Could not find {asked} of model {name}", StatusCode.NOT_FOUND)
        reply = get_model_status_pb2.GetModelStatusResponse()
        for each in numbers:
            state, error = states[each]
            status = {"error_code": "UNKNOWN" if error else "OK", "error_message": error}
            reply.model_version_status.add(version=each, state=state, status=status)
        return reply


def _wanted_versions(model: Any) -> set[int]:
    """Return the complete versions on disk that the model's version policy selects."""
    policy = model.model_version_policy
    names = filter(str.isdecimal, files.children(model.base_path))
    present = sorted(
        int(n) for n in names if files.exists(f"{model.base_path}/{n}/{EXPORT_MARKER}")
    )
    if policy.HasField("specific"):
        return set(policy.specific.versions) & set(present)
    return set(present if policy.HasField("all") else present[-(policy.latest.num_versions or 1) :])
