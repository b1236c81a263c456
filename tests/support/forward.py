"""Entry points into the product's own passes, for comparison with `reference`."""

from dataclasses import replace

import torch

from growable.tasks.text.head import CharacterHead, compute_logits
from growable.training import optimizers
from growable.training.optimizers import OptimizerBuffers
from growable.training.task import Batch
from growable.training.train_step import compute_gradients, get_step_buffers, prepare_step


def compute_model_logits(model, ids, state):
    outputs, state = model(CharacterHead.encode_inputs(model, ids[..., None]), state)
    return compute_logits(model, outputs).unflatten(0, ids.shape), state


def create_batch(ids):
    return Batch(ids[:-1, :, None], ids[1:], torch.ones(ids[1:].shape, dtype=torch.bool))


def run_backward_pass(network, batch, recipe, precision="fp32"):
    """Run a step up to its gradients."""
    recipe = replace(recipe, precision=precision)
    buffers = get_step_buffers(None, network, batch, recipe)
    return compute_gradients(CharacterHead, network, buffers, prepare_step(network, batch, recipe, buffers))


def run_dense_update(network, gradients, recipe):
    buffers = OptimizerBuffers(network.architecture, recipe.optimizer, network.device)
    variant = optimizers.prepare_update(network, recipe, buffers)
    optimizers.apply_update(network, gradients, buffers, variant, torch.float32)
    optimizers.count_update(network, buffers)


def run_embedding_update(network, key, indices, input_gradient, recipe):
    buffers = OptimizerBuffers(network.architecture, recipe.optimizer, network.device)
    variant = optimizers.prepare_update(network, recipe, buffers)
    optimizers.update_embedding(network, key, indices, input_gradient, buffers, variant)
