"""MC2 in PyTorch: a plain loop, `torch.func`, higher and learn2learn."""

import contextlib
import functools
import importlib
import os
import sys
import types
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.implementation import BaselineImplementation
from benchmarks.workloads import META_PREFIXES, TASK_ARRAY_NAMES, Arrays, Workload

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
Tensors = dict[str, Tensor]
torch.backends.cudnn.benchmark = True
# Use TF32 on a GPU, as this library does by default.
torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True
enable_float64 = contextlib.nullcontext  # PyTorch computes in the dtype of its inputs.


def get_device_name() -> str:
    """Returns the model name of the GPU that runs the peers, or "cpu"."""
    return torch.cuda.get_device_name() if DEVICE.type == "cuda" else "cpu"


def apply_network(workload: Workload, params: Tensors, x: Tensor, vmapped: bool = False) -> Tensor:
    """Runs the forward pass of a workload's MLP or Conv4.

    Args:
        workload: Determines the architecture.
        params: The parameters in PyTorch's layouts, under names such as `Conv_0/kernel`.
        x: Inputs of shape (batch, features) or (batch, channels, height, width).
        vmapped: Whether the call is under `torch.func.vmap`.

    Returns:
        Outputs of shape (batch, ways).
    """
    for index in range(len(workload.hidden_widths)):
        layer = f"Dense_{index}"
        x = functional.linear(x, params[f"{layer}/kernel"], params[f"{layer}/bias"]).relu()
    if workload.is_convolutional:
        for index in range(4):
            stride = 1 if workload.pooled else 2
            x = functional.conv2d(x, params[f"Conv_{index}/kernel"], stride=stride, padding=1)
            affine = params[f"BatchNorm_{index}/scale"], params[f"BatchNorm_{index}/bias"]
            # Under vmap, PyTorch 2.13 computes a wrong second derivative of the fused affine form.
            if vmapped:
                scale, bias = (vector[:, None, None] for vector in affine)
                x = torch.addcmul(bias, functional.batch_norm(x, None, None, training=True), scale)
            else:
                x = functional.batch_norm(x, None, None, *affine, training=True)
            # Pooling commutes with ReLU, and pooling first leaves a quarter of the elements.
            x = (functional.max_pool2d(x, 2) if workload.pooled else x).relu()
        x = x.permute(0, 2, 3, 1).flatten(1) if workload.pooled else x.mean((2, 3))
    return functional.linear(x, params["head/kernel"], params["head/bias"])


def precondition_gradient(gradient: Tensor, curvature: Tensors, name: str) -> Tensor:
    """Applies the MC2 curvature to the gradient of one parameter.

    Args:
        gradient: Has shape (outputs,), (outputs, inputs) or (outputs, inputs, 3, 3).
        curvature: The multipliers and factors of all parameters.
        name: The name of the parameter.

    Returns:
        The preconditioned gradient, in the shape of `gradient`.
    """
    if gradient.ndim == 1:
        return gradient * curvature[name]
    if gradient.ndim == 2:
        return curvature[f"{name}/o"] @ gradient @ curvature[f"{name}/i"].T
    update = curvature[f"{name}/i"] @ (gradient.flatten(2) @ curvature[f"{name}/f"].T)
    return (curvature[f"{name}/o"] @ update.flatten(1)).view(gradient.shape)


class NetworkModule(nn.Module):
    """`apply_network` as an `nn.Module`, which learn2learn and higher require."""

    def __init__(self, workload: Workload, params: Tensors) -> None:
        super().__init__()
        self.workload, self.param_names = workload, list(params)
        for name, param in params.items():
            self.register_parameter(name, param)

    def forward(self, x: Tensor) -> Tensor:
        """Calls `apply_network` with the module's current parameters."""
        params = {name: getattr(self, name) for name in self.param_names}
        return apply_network(self.workload, params, x)


class LoopPeer(BaselineImplementation):
    """A Python loop over tasks, with `autograd.grad(create_graph=True)` in the inner loop.

    Args:
        workload: The workload to run.
        arrays: The initial parameters, the curvature and the tasks, in Flax's layouts.
        channels_last: Whether images keep the channels-last memory format.
        cuda_graph: Whether to capture the outer step as a CUDA graph and replay it, so that Python
            launches no kernels.
    """

    def __init__(
        self,
        workload: Workload,
        arrays: Arrays,
        channels_last: bool = False,
        cuda_graph: bool = False,
    ) -> None:
        tensors = {name: torch.tensor(x, device=DEVICE) for name, x in arrays.items()}
        self.workload = workload
        self.params, self.curvature = (
            {
                name.removeprefix(prefix): nn.Parameter(_to_torch_layout(name, x).contiguous())
                for name, x in tensors.items()
                if name.startswith(prefix)
            }
            for prefix in META_PREFIXES
        )
        self.tasks = [tensors[name] for name in TASK_ARRAY_NAMES]
        if workload.is_convolutional:
            for index in (0, 2):  # The support inputs and the query inputs.
                images = self.tasks[index].permute(0, 1, 4, 2, 3)
                self.tasks[index] = images if channels_last else images.contiguous()
        self.loss_fn = functional.mse_loss if workload.is_regression else functional.cross_entropy
        self._set_up_library()
        self.meta_params = [*self.params.values(), *self.curvature.values()]
        self.optimizer = torch.optim.Adam(self.meta_params, fused=True, capturable=cuda_graph)
        self.step_fn = self._capture_step() if cuda_graph else self._take_step

    def compute_gradient(self) -> Arrays:
        """See `BaselineImplementation.compute_gradient`."""
        self.step_fn()
        gradient = {
            f"params/{name}": _to_flax_layout(name, x.grad) for name, x in self.params.items()
        }
        gradient |= {f"rule/{name}": x.grad for name, x in self.curvature.items()}
        return {name: x.cpu().numpy() for name, x in gradient.items()}

    def run(self, steps: int) -> None:
        """See `BaselineImplementation.run`."""
        for _ in range(steps):
            self.step_fn()
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()

    def _set_up_library(self) -> None:
        """Lets a subclass build its library's objects before the optimizer is created."""

    def _take_step(self) -> None:
        self.optimizer.zero_grad()
        self._accumulate_gradients()
        self.optimizer.step()

    def _capture_step(self) -> Callable[[], None]:
        """Captures a step as a CUDA graph, restores the parameters, and returns its `replay`."""
        initial_values = [parameter.detach().clone() for parameter in self.meta_params]
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # Autotuning and lazy allocation cannot be captured.
            self._take_step()
            self._take_step()
        with torch.cuda.graph(graph, stream=stream):
            self._take_step()
        for parameter, value in zip(self.meta_params, initial_values, strict=True):
            parameter.data.copy_(value)
        return graph.replay

    def _accumulate_gradients(self) -> None:
        for task in zip(*self.tasks, strict=True):
            (self._compute_query_loss(*task) / self.workload.task_count).backward()

    def _compute_query_loss(self, x: Tensor, y: Tensor, query_x: Tensor, query_y: Tensor) -> Tensor:
        """Adapts to one task's support set `x`, `y`, and returns the loss on its query set."""
        params = self.params
        for _ in range(self.workload.inner_steps):
            loss = self.loss_fn(apply_network(self.workload, params, x), y)
            gradients = torch.autograd.grad(loss, list(params.values()), create_graph=True)
            params = self._apply_inner_update(params, dict(zip(params, gradients, strict=True)))
        return self.loss_fn(apply_network(self.workload, params, query_x), query_y)

    def _apply_inner_update(self, params: Tensors, gradients: Tensors) -> Tensors:
        rate, curvature = self.workload.inner_rate, self.curvature
        return {
            name: param.sub(precondition_gradient(gradients[name], curvature, name), alpha=rate)
            for name, param in params.items()
        }


class TorchFuncPeer(LoopPeer):
    """`torch.func.vmap` over `chunk` tasks at a time. The other arguments are `LoopPeer`'s."""

    def __init__(self, workload: Workload, arrays: Arrays, chunk: int, **options: bool) -> None:
        self.chunk_size = chunk  # Set first, because capturing a CUDA graph already runs steps.
        super().__init__(workload, arrays, **options)

    def _accumulate_gradients(self) -> None:
        for chunk in zip(*(x.split(self.chunk_size) for x in self.tasks), strict=True):
            losses = torch.func.vmap(self._compute_query_loss)(*chunk)
            (losses.sum() / self.workload.task_count).backward()

    def _compute_query_loss(self, x: Tensor, y: Tensor, query_x: Tensor, query_y: Tensor) -> Tensor:
        apply_fn = functools.partial(apply_network, self.workload, vmapped=True)
        gradient_fn = torch.func.grad(lambda params: self.loss_fn(apply_fn(params, x), y))
        params = self.params
        for _ in range(self.workload.inner_steps):
            params = self._apply_inner_update(params, gradient_fn(params))
        return self.loss_fn(apply_fn(params, query_x), query_y)


class HigherPeer(LoopPeer):
    """higher's differentiable SGD, with the curvature as its gradient callback."""

    def _set_up_library(self) -> None:
        self.higher = importlib.import_module("higher")
        self.model = NetworkModule(self.workload, self.params)
        self.inner_optimizer = torch.optim.SGD(self.model.parameters(), self.workload.inner_rate)

    def _compute_query_loss(self, x: Tensor, y: Tensor, query_x: Tensor, query_y: Tensor) -> Tensor:
        def precondition_gradients(gradients: list[Tensor]) -> list[Tensor]:
            return [
                precondition_gradient(gradient, self.curvature, name)
                for name, gradient in zip(self.params, gradients, strict=True)
            ]

        with self.higher.innerloop_ctx(
            self.model, self.inner_optimizer, copy_initial_weights=False
        ) as (model, optimizer):
            for _ in range(self.workload.inner_steps):
                optimizer.step(self.loss_fn(model(x), y), grad_callback=precondition_gradients)
            return self.loss_fn(model(query_x), query_y)


class Learn2LearnPeer(LoopPeer):
    """learn2learn's `GBML` with its `MetaCurvatureTransform`."""

    def compute_gradient(self) -> Arrays:
        """See `BaselineImplementation.compute_gradient`."""
        gradient = super().compute_gradient()
        return {name: x.T if name.endswith("/i") else x for name, x in gradient.items()}

    def _set_up_library(self) -> None:
        library, curvature = _import_learn2learn(), self.curvature
        model, rate = NetworkModule(self.workload, self.params), self.workload.inner_rate
        self.learner = library.GBML(model, library.optim.MetaCurvatureTransform, rate)
        # learn2learn's `mc_in` acts on a weight's first axis, which is the output axis. Its
        # `mc_out` multiplies from the right, so it is the transpose of M_i.
        transforms = self.learner.compute_update.transforms_modules
        for name, transform in zip(self.params, transforms, strict=True):
            if name in curvature:
                transform.mc = curvature[name]
                continue
            curvature[f"{name}/i"] = nn.Parameter(curvature[f"{name}/i"].data.T.contiguous())
            transform.mc_in, transform.mc_out = curvature[f"{name}/o"], curvature[f"{name}/i"]
            if f"{name}/f" in curvature:
                transform.mc_f = curvature[f"{name}/f"]

    def _compute_query_loss(self, x: Tensor, y: Tensor, query_x: Tensor, query_y: Tensor) -> Tensor:
        model = self.learner.clone()
        for _ in range(self.workload.inner_steps):
            model.adapt(self.loss_fn(model(x), y))
        return self.loss_fn(model(query_x), query_y)


_LOOP_PEERS = {"torch loop": LoopPeer, "higher": HigherPeer, "learn2learn": Learn2LearnPeer}


def list_factories(
    peer_name: str, workload: Workload
) -> list[Callable[[Workload, Arrays], BaselineImplementation]]:
    """Lists the configurations of a peer, of which the worker selects the fastest.

    Args:
        peer_name: A PyTorch peer's name. The suffix " graph" selects CUDA graph replay.
        workload: Determines which memory formats and chunk sizes apply.

    Returns:
        A constructor for each combination of memory format and, for `torch.func`, chunk size.
    """
    base_name, factories = peer_name.removesuffix(" graph"), []
    for channels_last in (False, True) if workload.is_convolutional else (False,):
        options = {"channels_last": channels_last, "cuda_graph": base_name != peer_name}
        if base_name == "torch.func":
            for chunk in sorted({workload.task_count, max(2, workload.task_count // 4), 2}):
                factories.append(functools.partial(TorchFuncPeer, chunk=chunk, **options))
        else:
            factories.append(functools.partial(_LOOP_PEERS[base_name], **options))
    return factories


@functools.cache
def _import_learn2learn() -> types.ModuleType:
    """Imports the pure-Python part of learn2learn 0.2.0, which does not build on Python 3.11."""
    root = Path(os.environ["LEARN2LEARN_SOURCE"]) / "learn2learn"
    for name, path in (("learn2learn", root), ("learn2learn.algorithms", root / "algorithms")):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(path)]
    library, utils = sys.modules["learn2learn"], importlib.import_module("learn2learn.utils")
    library.clone_module, library.update_module = utils.clone_module, utils.update_module
    importlib.import_module("learn2learn.optim")
    library.GBML = importlib.import_module("learn2learn.algorithms.gbml").GBML
    return library


def _to_torch_layout(name: str, x: Tensor) -> Tensor:
    if not name.endswith("kernel"):
        return x
    return x.T if x.ndim == 2 else x.permute(3, 2, 0, 1)


def _to_flax_layout(name: str, x: Tensor) -> Tensor:
    if not name.endswith("kernel"):
        return x
    return x.T if x.ndim == 2 else x.permute(2, 3, 1, 0)
