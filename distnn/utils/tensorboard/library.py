"""The parts of tensorboardX in use, loaded without PyTorch."""

# mypy: disable-error-code="import-untyped"

import contextlib
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def _hidden(module: str) -> Iterator[None]:
    """Make importing `module` fail meanwhile, unless the program has it already."""
    if module in sys.modules:
        yield
        return
    sys.modules[module] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules[module]


try:
    with _hidden("torch"):  # tensorboardX would import it, for a type annotation, wherever it is installed
        from PIL import Image
        from tensorboardX import embedding, summary, utils
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto import event_pb2, graph_pb2, plugin_hparams_pb2, summary_pb2, tensor_pb2
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"distnn.utils.tensorboard needs {error.name}: pip install 'distnn[tensorboard]'", name=error.name
    ) from error

__all__ = [
    "EventsWriter",
    "Image",
    "embedding",
    "event_pb2",
    "graph_pb2",
    "plugin_hparams_pb2",
    "summary",
    "summary_pb2",
    "tensor_pb2",
    "utils",
]
