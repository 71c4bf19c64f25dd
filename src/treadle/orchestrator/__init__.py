"""From task indices to training batches: dispatch, ledger, algorithms, filters, packing."""
