import gc

import pytest
import torch
from torch import nn

from growable.nn.owners import ParameterOwners


@pytest.mark.parametrize("is_frozen", [False, True])
def test_the_owners_of_a_parameter_are_found_even_in_a_frozen_heap(is_frozen):
    linear = nn.Linear(1, 1)
    optimizers = [torch.optim.SGD([parameter]) for parameter in linear.parameters()]
    gc.unfreeze()
    if is_frozen:
        gc.freeze()
    try:
        owners = ParameterOwners([linear.weight])
        assert bool(gc.get_freeze_count()) == is_frozen
    finally:
        gc.unfreeze()
    assert owners.optimizers == optimizers[:1]
    assert owners.get_modules(linear.weight) == [linear]
