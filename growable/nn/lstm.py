"""`growable.LSTM`: a module that is called like `nn.LSTM`, and supports the trainer's edits."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from growable import limits
from growable.errors import Refused
from growable.model.architecture import READOUT, Architecture, CellType, Layer, Wiring
from growable.model.forward import TensorDict
from growable.model.state import AVERAGE, WEIGHTS, ModelState, create_model_state
from growable.nn import binding
from growable.nn.binding import gather_tensor_groups, scatter_parameters
from growable.nn.hidden_state import (
    remap_lstm_state,
)
from growable.nn.input_buffer import InputBuffer, build_calibration_batches, get_input_buffer
from growable.nn.module import RecurrentLayers
from growable.nn.module_sizes import check_positive_integer
from growable.nn.outcome import Outcome
from growable.nn.owners import Optimizers
from growable.nn.state_dict import build_torch_lstm, check_supported_options, get_effective_weights
from growable.nn.transaction import ENCLOSING_TRANSACTION, GRADIENT, ParameterTransaction
from growable.policy.schema import LayerSettings, check_layer_name
from growable.surgery.edits import Edit, collect_renames, diff_architectures
from growable.surgery.importance import (
    CalibrationBatch,
    compute_mean_activations,
    estimate_output_importance,
    update_importance,
)
from growable.surgery.operations import (
    CalibrationBatchFactory,
    compute_output_change,
    execute_edits_in_stages,
    fill_missing_importance,
    replace_nodes,
    reshape_state,
)
from growable.surgery.remap import IndexMapping

Readers = Sequence[nn.Linear]
EditedState = tuple[ModelState, IndexMapping, list[Edit]]
EditFunction = Callable[[ModelState, CalibrationBatchFactory, int], EditedState]


def _build_layer(name: str, **settings: Any) -> Layer:
    """Create a layer from `settings`, with the same validation as in a policy."""
    try:
        return LayerSettings(**settings).to_layer(check_layer_name(name))
    except ValidationError as error:
        first_error = error.errors()[0]
        raise Refused(f"{name}.{first_error['loc'][0]}: {first_error['msg']}.") from None
    except ValueError as error:
        raise Refused(f'"{name}" {error}.') from None


def _drop_unset(**settings: Any) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if value is not None}


def _check_fan_in(layer: Layer, fan_in: int | None) -> None:
    if fan_in is not None and layer.wiring == "dense":
        raise Refused(f'{fan_in=} has no effect on the dense layer "{layer.name}". Pass a sparse `wiring` with it.')


class LSTM(RecurrentLayers):
    """A replacement for `nn.LSTM` whose layers, named l0, l1, …, can be resized, rewired, inserted and removed.

    An edit that raises leaves the module, its readers and their optimizers unchanged.

    Args:
        input_size: The number of input features.
        hidden_size: The width of every layer, or a sequence with one width for each layer.
        num_layers: The number of layers, if `hidden_size` is one number.
        bias: Whether the layers have biases.
        batch_first: Whether inputs and outputs are (batch, time, features) instead of (time, batch, features).
        dropout: The dropout probability between layers.
        bidirectional: Must be false.
        proj_size: Must be 0.
        device: The parameters' device.
        dtype: The parameters' data type.

    Raises:
        Refused: If a size is out of range, `num_layers` contradicts `hidden_size`, or `bidirectional` or
            `proj_size` is set.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int | Sequence[int],
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_supported_options(bidirectional, proj_size)
        widths = list(hidden_size) if isinstance(hidden_size, Sequence) else [hidden_size] * num_layers
        if input_size < 1 or not widths or not 0 <= dropout <= 1:
            raise Refused("input_size and num_layers should be at least 1, and dropout between 0 and 1.")
        if num_layers not in (1, len(widths)):
            raise Refused(f"hidden_size has {len(widths)} widths, but {num_layers=}.")
        architecture = Architecture.create_empty(input_size).replace_layers(
            [_build_layer(f"l{layer_index}", width=width) for layer_index, width in enumerate(widths)]
        )
        super().__init__(create_model_state(architecture, torch.default_generator), bias, batch_first, dropout)
        self.to(device=device, dtype=dtype)
        get_input_buffer(self).is_untrained = True

    @staticmethod
    def from_model_state(
        model_state: ModelState, bias: bool = True, batch_first: bool = False, dropout: float = 0.0
    ) -> LSTM:
        lstm = LSTM.__new__(LSTM)
        RecurrentLayers.__init__(
            lstm,
            replace(model_state, tensor_groups={WEIGHTS: model_state.tensor_groups.get(AVERAGE, model_state.weights)}),
            bias,
            batch_first,
            dropout,
        )
        return lstm

    @staticmethod
    def from_torch(plain: nn.LSTM) -> LSTM:
        """Convert an `nn.LSTM`.

        Args:
            plain: The module to copy. It is left unchanged.

        Returns:
            A `growable.LSTM` that computes the same function.

        Raises:
            Refused: If `plain` is not an `nn.LSTM`, is bidirectional, or has projections.
        """
        if not isinstance(plain, nn.LSTM):
            raise Refused(f"from_torch takes an nn.LSTM, not a {type(plain).__name__}.")
        check_supported_options(plain.bidirectional, plain.proj_size)
        template = next(plain.parameters())
        with torch.random.fork_rng([]):
            lstm = LSTM(
                plain.input_size, plain.hidden_size, plain.num_layers, plain.bias, plain.batch_first, plain.dropout
            )
        lstm.to(template).load_state_dict(get_effective_weights(plain))
        for name, parameter in plain.named_parameters():
            lstm._parameters.get(name, parameter).requires_grad_(parameter.requires_grad)  # type: ignore[union-attr]
        return lstm.train(plain.training)

    def to_torch(self) -> nn.LSTM:
        """Convert to an `nn.LSTM`.

        Returns:
            A copy in which narrower layers are padded with nodes whose output is always zero.

        Raises:
            Refused: If a layer is slow, has another kind of cell, or reads more than the layer below it.
        """
        return build_torch_lstm(self._build_functional_model(), self.bias, self.batch_first, self.dropout).train(
            self.training
        )

    def to_model_state(
        self, readers: Readers = (), read_parameter: Callable[[Tensor], TensorDict] | None = None
    ) -> ModelState:
        """Return the layers and `readers` as a `ModelState` that may share memory with them.

        `read_parameter` returns a parameter's tensors by role, and defaults to only its value.
        """
        binding.check_readers(readers, self.output_size)
        architecture = self.architecture.replace_output_size(sum(reader.out_features for reader in readers))
        tensor_groups = gather_tensor_groups(
            architecture,
            self._get_parameters_by_layer(),
            readers,
            read_parameter or (lambda parameter: {WEIGHTS: parameter.detach()}),
        )
        return replace(self._metadata, architecture=architecture, tensor_groups=tensor_groups)

    # Edits

    def resize(
        self, layer: int | str, width: int, *, readers: Readers = (), optimizer: Optimizers = None, inputs: Any = None
    ) -> Outcome:
        """Change one layer's width. Widening preserves the function; shrinking removes the least useful nodes.

        Args:
            layer: The layer's index or name.
            width: The new number of nodes.
            readers: The `nn.Linear` modules that read the output. They are edited in place.
            optimizer: An optimizer or a list of them. Those that hold the parameters are also found without it.
            inputs: A batch or a list of batches, to which an inexact edit is fitted. Defaults to the latest inputs.

        Returns:
            The edits made, the relative change of the output, and a converter for recurrent states.

        Raises:
            Refused: If `layer` does not exist, `width` is out of range, or a shrink has no inputs.
        """
        return self.rewire(layer, width=width, readers=readers, optimizer=optimizer, inputs=inputs)

    def resize_all(
        self, width: int, *, readers: Readers = (), optimizer: Optimizers = None, inputs: Any = None
    ) -> Outcome:
        """Give every layer `width` nodes, in one edit. The other arguments and the result are as for `resize`."""
        design = [replace(layer, width=width) for layer in self.architecture.get_unresolved_layers()]
        return self.apply_design(design, readers=readers, optimizer=optimizer, inputs=inputs)

    def rewire(
        self,
        layer: int | str,
        *,
        width: int | None = None,
        cell: CellType | None = None,
        every: int | None = None,
        super: bool | None = None,
        wiring: Wiring | None = None,
        fan_in: int | None = None,
        reads: Sequence[str] | None = None,
        readers: Readers = (),
        optimizer: Optimizers = None,
        inputs: Any = None,
    ) -> Outcome:
        """Change a layer's settings, as in a policy. A setting that is None keeps its value.

        Args:
            layer: The layer's index or name, or "readout", whose only setting is `reads`.
            width: The number of nodes.
            cell: The kind of node: "lstm", "gru" or "tanh".
            every: The number of timesteps between two updates of the layer.
            super: Whether the layer reads the input and all earlier layers, and feeds all later ones.
            wiring: The connectivity: "dense", "local" or "exponential".
            fan_in: With sparse wiring, the number of nodes that a node reads in each source.
            reads: The layer's sources: "input" or earlier layers.
            readers: The `nn.Linear` modules that read the output. They are edited in place.
            optimizer: An optimizer or a list of them. Those that hold the parameters are also found without it.
            inputs: A batch or a list of batches, to which an inexact edit is fitted. Defaults to the latest inputs.

        Returns:
            The edits made, the relative change of the output, and a converter for recurrent states.

        Raises:
            Refused: If a setting is invalid or has no effect, or an inexact edit has no inputs.
        """
        settings = _drop_unset(
            width=width, cell=cell, every=every, super=super, wiring=wiring, fan_in=fan_in, reads=reads
        )
        design = self.architecture.get_unresolved_layers()
        readout: tuple[str, ...] = ()
        if layer == READOUT:
            if unsupported := sorted(settings.keys() - {"reads"}):
                raise Refused(f'The only setting of "readout" is `reads`; got {", ".join(unsupported)}.')
            readout = _build_layer("output", width=1, **settings).reads
        else:
            index = self._get_layer_index(layer)
            design[index] = _build_layer(**{**vars(design[index]), "reads": None, **settings})
            _check_fan_in(design[index], fan_in)
        return self.apply_design(design, readout, readers=readers, optimizer=optimizer, inputs=inputs)

    def insert(
        self,
        index: int,
        width: int,
        name: str | None = None,
        *,
        cell: CellType | None = None,
        every: int | None = None,
        super: bool | None = None,
        wiring: Wiring | None = None,
        fan_in: int | None = None,
        reads: Sequence[str] | None = None,
        readers: Readers = (),
        optimizer: Optimizers = None,
        inputs: Any = None,
    ) -> Outcome:
        """Insert a layer. The old connections stay beside it, which preserves the function.

        A setting that is None has the same default as in a policy.

        Args:
            index: The new layer's position, as in `list.insert`.
            width: The number of nodes.
            name: The layer's name. Defaults to the first unused of l0, l1, ….
            cell: The kind of node: "lstm", "gru" or "tanh".
            every: The number of timesteps between two updates of the layer.
            super: Whether the layer reads the input and all earlier layers, and feeds all later ones.
            wiring: The connectivity: "dense", "local" or "exponential".
            fan_in: With sparse wiring, the number of nodes that a node reads in each source.
            reads: The layer's sources: "input" or earlier layers.
            readers: The `nn.Linear` modules that read the output. They are edited in place.
            optimizer: An optimizer or a list of them. Those that hold the parameters are also found without it.
            inputs: A batch or a list of batches, to which an inexact edit is fitted. Defaults to the latest inputs.

        Returns:
            The edits made, the relative change of the output, and a converter for recurrent states.

        Raises:
            Refused: If `name` is in use, or a setting is invalid or has no effect.
        """
        existing = self.architecture.layers_by_name
        if name in existing:
            raise Refused(f'There is a layer named "{name}" already.')
        name = name or next(
            f"l{layer_index}" for layer_index in range(len(existing)) if f"l{layer_index}" not in existing
        )
        new_layer = _build_layer(
            name,
            width=width,
            **_drop_unset(cell=cell, every=every, super=super, wiring=wiring, fan_in=fan_in, reads=reads),
        )
        _check_fan_in(new_layer, fan_in)
        design = self.architecture.get_unresolved_layers()
        design.insert(index, new_layer)
        return self.apply_design(design, readers=readers, optimizer=optimizer, inputs=inputs)

    def remove(
        self, layer: int | str, *, readers: Readers = (), optimizer: Optimizers = None, inputs: Any = None
    ) -> Outcome:
        """Remove a layer, and reconstruct its consumers by least squares.

        Args:
            layer: The layer's index or name.
            readers: The `nn.Linear` modules that read the output. They are edited in place.
            optimizer: An optimizer or a list of them. Those that hold the parameters are also found without it.
            inputs: A batch or a list of batches, to which an inexact edit is fitted. Defaults to the latest inputs.

        Returns:
            The edits made, the relative change of the output, and a converter for recurrent states.

        Raises:
            Refused: If `layer` does not exist or is the only one, or there are no inputs.
        """
        design = self.architecture.get_unresolved_layers()
        del design[self._get_layer_index(layer)]
        if not design:
            raise Refused("The only layer cannot be removed.")
        return self.apply_design(design, readers=readers, optimizer=optimizer, inputs=inputs)

    def apply_design(
        self,
        design: Sequence[Layer],
        readout: Sequence[str] = (),
        *,
        readers: Readers = (),
        optimizer: Optimizers = None,
        inputs: Any = None,
    ) -> Outcome:
        """Make, as one edit, all changes that lead to the layers `design`, with `readout` as the output's sources."""
        edits = diff_architectures(self.architecture, self.architecture.replace_layers(design, readout))
        return self.apply_edits(edits, readers=readers, optimizer=optimizer, inputs=inputs)

    def apply_edits(
        self, edits: list[Edit], *, readers: Readers = (), optimizer: Optimizers = None, inputs: Any = None
    ) -> Outcome:
        """Apply `edits` as one edit. The other arguments and the result are as for `resize`."""

        def edit_state(model_state: ModelState, create_batches: CalibrationBatchFactory, seed: int) -> EditedState:
            return *execute_edits_in_stages(model_state, edits, create_batches, seed), edits

        return self._run_edit(edit_state, collect_renames(edits), readers, optimizer, inputs)

    def add_inputs(
        self, count: int, *, readers: Readers = (), optimizer: Optimizers = None, inputs: Any = None
    ) -> Outcome:
        """Append input features. Their weights start at zero, which preserves the function.

        Args:
            count: The number of features to append.
            readers: The `nn.Linear` modules that read the output. They are edited in place.
            optimizer: An optimizer or a list of them. Those that hold the parameters are also found without it.
            inputs: A batch or a list of batches, to which an inexact edit is fitted. Defaults to the latest inputs.

        Returns:
            The edits made, the relative change of the output, and a converter for recurrent states.

        Raises:
            Refused: If `count` is not a positive integer within the width limit.
        """
        count = check_positive_integer("count", count, limits.MAX_WIDTH)

        def edit_state(model_state: ModelState, create_batches: CalibrationBatchFactory, seed: int) -> EditedState:
            target = replace(model_state.architecture, inputs=self.input_size + count)
            return *reshape_state(model_state, target, create_batches, seed), [
                Edit("inputs", f"add {count} to the inputs")
            ]

        return self._run_edit(edit_state, {}, readers, optimizer, inputs)

    def cull(
        self,
        fraction: float = 0.0,
        ids: Sequence[int] = (),
        *,
        readers: Readers = (),
        optimizer: Optimizers = None,
        inputs: Any = None,
    ) -> Outcome:
        """Replace nodes with new ones, and reconstruct their consumers by least squares.

        Args:
            fraction: The share of each layer to replace, least useful first, with 0 < fraction < 1.
            ids: The nodes to replace instead, from `node_ids`.
            readers: The `nn.Linear` modules that read the output. They are edited in place.
            optimizer: An optimizer or a list of them. Those that hold the parameters are also found without it.
            inputs: A batch or a list of batches, to which an inexact edit is fitted. Defaults to the latest inputs.

        Returns:
            The edits made, the relative change of the output, and a converter for recurrent states.

        Raises:
            Refused: If both or neither of `fraction` and `ids` are given, an id is unknown, or there are no
                inputs.
        """
        if bool(fraction) == bool(len(ids)) or not 0 <= fraction < 1:
            raise Refused(f"cull() requires either 0 < fraction < 1 or `ids`; got {fraction=}, {ids=}.")

        def edit_state(model_state: ModelState, create_batches: CalibrationBatchFactory, seed: int) -> EditedState:
            model_state = model_state if len(ids) else fill_missing_importance(model_state, create_batches)
            return replace_nodes(
                model_state, create_batches, seed, fraction=fraction, ids=[int(node_id) for node_id in ids]
            )

        return self._run_edit(edit_state, {}, readers, optimizer, inputs)

    def _run_edit(
        self, edit_state: EditFunction, renames: dict[str, str], readers: Readers, optimizer: Optimizers, inputs: Any
    ) -> Outcome:
        old_architecture = self.architecture.rename_layers(renames)
        seed = int(torch.randint(2**31, ()))
        compute_dtype = torch.promote_types(next(self.parameters()).dtype, torch.float32)
        get_batches = cache(lambda: self.get_calibration_batches(inputs, compute_dtype))
        old_parameters = {
            renames.get(name, name): parameters for name, parameters in self._get_parameters_by_layer().items()
        }
        with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
            binding.check_readers(readers, self.output_size)
            with ENCLOSING_TRANSACTION.get() or ParameterTransaction([self, *readers], optimizer) as transaction:
                if any(
                    not isinstance(weight, nn.Parameter)
                    for parameters in old_parameters.values()
                    for weight in parameters
                ):
                    raise Refused("A weight is computed from other tensors, as by weight_norm. Remove that first.")
                old_state = self.to_model_state(readers, transaction.read_parameter).map_tensors(
                    lambda tensor: tensor.to(compute_dtype) if tensor.element_size() == 2 else tensor
                )
                model_state, mapping, edits = edit_state(old_state, lambda _: get_batches(), seed)
                change = (
                    0.0
                    if all(edit.exact for edit in edits)
                    else compute_output_change(old_state, model_state, get_batches())
                )
                new_parameters = scatter_parameters(
                    transaction, model_state, mapping.source_indices, old_parameters, readers
                )
                self._install_state(transaction, model_state, new_parameters)
        return Outcome(edits, change, partial(remap_lstm_state, old_architecture, mapping))

    def get_calibration_batches(self, inputs: Any, dtype: torch.dtype) -> list[CalibrationBatch]:
        """Convert `inputs`: batches, an `InputBuffer`, or None for this module's latest inputs."""
        if inputs is None or isinstance(inputs, InputBuffer):
            buffered = (inputs or get_input_buffer(self)).get_calibration_batches(dtype)
            if usable := [batch for batch in buffered if batch.inputs.shape[-1] == self.input_size]:
                return usable
            if get_input_buffer(self).is_untrained:  # no learned function to preserve, so zeros suffice
                return build_calibration_batches([torch.zeros(8, 1, self.input_size)], dtype)
            raise Refused("This edit removes nodes or connections, so it needs real `inputs` to be fitted to.")
        batches: list[Any] = [inputs] if isinstance(inputs, Tensor | PackedSequence) else list(inputs)
        for index, batch in enumerate(batches):
            if isinstance(batch, PackedSequence):
                self._check_input_shape(batch.data, 2)
            else:
                batches[index] = batch[:, None] if batch.dim() == 2 else batch.transpose(0, int(self.batch_first))
                self._check_input_shape(batches[index], 3)
        return build_calibration_batches(batches, dtype)

    def _get_layer_index(self, layer: int | str) -> int:
        names = list(self.architecture.widths)
        if isinstance(layer, str) and layer in names:
            return names.index(layer)
        if isinstance(layer, int) and -len(names) <= layer < len(names):
            return layer % len(names)
        raise Refused(f"There is no layer {layer!r}. The layers are: {', '.join(names)}.")

    # Usefulness

    def measure(self, readers: Readers = ()) -> None:
        """Update each node's usefulness from the current gradients. Call it between `backward` and `optimizer.step`.

        Args:
            readers: The `nn.Linear` modules that read the output.

        Raises:
            Refused: If there are no gradients, or a reader does not fit the output.
        """
        layer_outputs = get_input_buffer(self).last_layer_outputs
        if not layer_outputs or all(parameter.grad is None for parameter in self.parameters()):
            raise Refused("The parameters have no gradients. Call `measure` after `backward`.")
        model_state = self.to_model_state(
            readers,
            lambda tensor: {WEIGHTS: tensor.detach()} | ({} if tensor.grad is None else {GRADIENT: tensor.grad}),
        )
        inputs = next(iter(layer_outputs.values())).values
        update_importance(
            model_state,
            model_state.tensor_groups[GRADIENT],
            compute_mean_activations(layer_outputs),
            inputs.shape[:2].numel(),
        )
        self._metadata.step += 1

    def estimate_importance(self, inputs: Any, readers: Readers = ()) -> TensorDict:
        """Return the values of `growable.usefulness` for each layer. It needs no labels and no earlier calls."""
        model_state = self.to_model_state(readers).map_tensors(
            lambda tensor: tensor.float().cpu() if tensor.is_floating_point() else tensor.cpu()
        )
        return estimate_output_importance(model_state, self.get_calibration_batches(inputs, torch.float32))

    def usefulness(self, layer: int | str) -> Tensor:
        """Return a layer's usefulness.

        Args:
            layer: The layer's index or name.

        Returns:
            For each node, the estimated rise in loss if it were held at its mean. Zero before any measurement.

        Raises:
            Refused: If `layer` does not exist.
        """
        return self._metadata.nodes[self.layers[self._get_layer_index(layer)].name]["usefulness"].clone()

    def node_ids(self, layer: int | str) -> Tensor:
        """Return a layer's node ids.

        Args:
            layer: The layer's index or name.

        Returns:
            One id for each node. A node keeps its id through edits, and no id is reused.

        Raises:
            Refused: If `layer` does not exist.
        """
        return self._metadata.nodes[self.layers[self._get_layer_index(layer)].name]["id"].clone()
