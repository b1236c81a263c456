"""Converts between a `ModelState` and the parameters and optimizer moments of a `growable.LSTM` and its readers."""

from collections.abc import Callable, Sequence
from itertools import chain

from torch import Tensor, nn

from growable.errors import Refused
from growable.model.architecture import READOUT, Architecture, ParameterSpec, get_bias_key, get_connection_key
from growable.model.forward import TensorDict, concatenate_tensors
from growable.model.state import WEIGHTS, ModelState
from growable.nn.state_dict import merge_into_parameters, split_into_connections
from growable.nn.transaction import ParameterTransaction
from growable.surgery.remap import get_initial_moment, is_weight_role, remap_axis

LayerParameters = dict[str, list[Tensor]]  # by layer, in the order of `PARAMETER_KINDS`


def check_readers(readers: Sequence[nn.Module], output_size: int) -> None:
    for reader in readers:
        if not isinstance(reader, nn.Linear):
            raise Refused(
                f"A reader must be the nn.Linear that takes the LSTM's output, not a {type(reader).__name__}."
            )
        if reader.in_features != output_size:
            raise Refused(f"A reader takes {reader.in_features} features, but the LSTM's output has {output_size}.")
        if "weight" not in reader._parameters:
            raise Refused("A reader computes its weight from other tensors, as weight_norm and prune do. Remove that.")


def gather_tensor_groups(
    architecture: Architecture,
    parameters: LayerParameters,
    readers: Sequence[nn.Linear],
    read_parameter: Callable[[Tensor], TensorDict],
) -> dict[str, TensorDict]:
    """Return a tensor group for each role that `read_parameter` gives.

    `readers` are concatenated into one readout, which has a bias only if all of them do.
    """
    all_parameters = chain(*parameters.values(), *(reader.parameters() for reader in readers))
    roles_by_parameter = {parameter: read_parameter(parameter) for parameter in all_parameters}

    def get_tensor(parameter: Tensor, role: str) -> Tensor:
        default = parameter.detach() if is_weight_role(role) else parameter.new_zeros(()).expand_as(parameter)
        return roles_by_parameter[parameter].get(role, default)

    tensor_groups = {}
    for role in dict.fromkeys(chain(*roles_by_parameter.values())):
        tensors = tensor_groups[role] = TensorDict()
        for layer in architecture.layers:
            layer_tensors = [get_tensor(parameter, role) for parameter in parameters[layer.name]]
            tensors |= split_into_connections(architecture, layer, layer_tensors, is_weight_role(role))
        if readers:
            producers = architecture.readout.reads
            weight = concatenate_tensors([get_tensor(reader.weight, role) for reader in readers], 0)
            parts = weight.split([architecture.get_width(producer) for producer in producers], 1)
            tensors |= {get_connection_key(READOUT, producer): part for producer, part in zip(producers, parts)}
            if all(reader.bias is not None for reader in readers):
                biases = [get_tensor(reader.bias, role) for reader in readers]
                tensors[get_bias_key(READOUT)] = concatenate_tensors(biases, 0)
    return tensor_groups


def scatter_parameters(
    transaction: ParameterTransaction,
    model_state: ModelState,
    source_indices: TensorDict,
    old_parameters: LayerParameters,
    readers: Sequence[nn.Linear],
) -> LayerParameters:
    """Write `model_state` into `old_parameters` and `readers`, and create parameters for new layers."""
    architecture = model_state.architecture
    parameters = LayerParameters()
    templates = next(iter(old_parameters.values()))
    for layer in architecture.layers:
        specs = list(architecture.iter_connections(layer))
        tensors_by_role = {
            role: merge_into_parameters(
                architecture, layer, _fill_missing_moments(model_state, role, specs), is_weight_role(role)
            )
            for role, tensors in model_state.tensor_groups.items()
            if role == WEIGHTS or get_bias_key(layer.name) in tensors or any(spec.key in tensors for spec in specs)
        }
        if layer.name not in old_parameters:
            parameters[layer.name] = [
                nn.Parameter(weight.to(template, copy=True), template.requires_grad)
                for weight, template in zip(tensors_by_role[WEIGHTS], templates)
            ]
            continue
        parameters[layer.name] = layer_parameters = old_parameters[layer.name]
        if (
            len(layer_parameters) > 2
            and len(tensors_by_role[WEIGHTS]) > 2
            and len(layer_parameters[3]) % layer.gate_count == 0
        ):
            # `bias_hh` keeps its values, and `bias_ih` gets the rest of the sum.
            total_bias = tensors_by_role[WEIGHTS][2]
            bias_hh = remap_axis(layer_parameters[3].detach().view(layer.gate_count, -1), source_indices[layer.name])
            bias_hh = bias_hh.flatten().to(total_bias)
            tensors_by_role[WEIGHTS][2:] = [total_bias - bias_hh, bias_hh]
        for index, parameter in enumerate(layer_parameters):
            transaction.write_parameter(
                parameter, {role: tensors[index] for role, tensors in tensors_by_role.items() if index < len(tensors)}
            )
    specs = list(architecture.iter_connections(architecture.readout))
    start = 0
    for reader in readers:
        rows = slice(start, start + reader.out_features)
        start = start + reader.out_features
        filled = {role: _fill_missing_moments(model_state, role, specs) for role in model_state.tensor_groups}
        transaction.write_parameter(
            reader.weight,
            {
                role: concatenate_tensors([tensors[spec.key][rows] for spec in specs])
                for role, tensors in filled.items()
            },
        )
        if get_bias_key(READOUT) in model_state.weights:
            transaction.write_parameter(
                reader.bias,
                {role: tensors[get_bias_key(READOUT)][rows] for role, tensors in model_state.tensor_groups.items()},
            )
    return parameters


def _fill_missing_moments(model_state: ModelState, role: str, specs: list[ParameterSpec]) -> TensorDict:
    """New connections share their parameter's step count, so their moments start at the mean, not at zero."""
    tensors = model_state.tensor_groups[role]
    sibling = next((tensors[spec.key] for spec in specs if spec.key in tensors), next(iter(tensors.values())))
    return {spec.key: get_initial_moment(role, sibling).expand(spec.shape) for spec in specs} | tensors
