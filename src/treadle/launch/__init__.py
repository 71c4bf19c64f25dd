"""The run config, the plan that follows from it, and the back ends that carry a plan out."""
