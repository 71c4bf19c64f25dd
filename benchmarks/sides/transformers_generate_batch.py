"""W5: transformers' continuous batching, which reads each prompt once and forks its samples."""

import torch
from job import read_job, time_generation
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

_NO_END_TOKEN = -1


def main() -> None:
    job = read_job()
    model = AutoModelForCausalLM.from_pretrained(job.model, dtype=torch.float32, attn_implementation="sdpa")
    sampling = GenerationConfig(
        do_sample=True,
        temperature=1.0,
        top_k=0,
        top_p=1.0,
        num_return_sequences=job.samples,
        eos_token_id=_NO_END_TOKEN,
    )
    # Small pages let samples share their prompt. Left to itself, it would set up a cache of most of the memory.
    batching = ContinuousBatchingConfig(page_size=16, num_blocks=512, max_batch_tokens=512, seed=job.seed)

    def generate(prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
        outputs = model.generate_batch(prompts, sampling, batching, persistent_manager=True, max_new_tokens=new_tokens)
        return [output.generated_tokens for output in outputs.values()]

    try:
        time_generation(job, generate)
    finally:
        model.destroy_cached_continuous_batching_manager()


if __name__ == "__main__":
    main()
