"""Executing a step: its `StepPlan`, the `InputBatch` on the device, the `ModelRunner`, and the `Executor` over them."""
