"""The recurrent model: architecture, state, forward pass and block-sparse kernels. It knows no task."""
