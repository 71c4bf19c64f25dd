"""W5: transformers' `generate`, on the whole batch at once."""

import torch
from job import read_job, time_generation
from transformers import AutoModelForCausalLM


def main() -> None:
    job = read_job()
    torch.manual_seed(job.seed)
    model = AutoModelForCausalLM.from_pretrained(job.model, dtype=torch.float32, attn_implementation="sdpa")
    model.generation_config.update(do_sample=True, temperature=1.0, top_k=0, top_p=1.0, eos_token_id=None)

    @torch.inference_mode()
    def generate(prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
        ids = torch.tensor(prompts)
        sequences = model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=new_tokens, num_return_sequences=job.samples
        )
        return sequences[:, ids.shape[1] :].tolist()

    time_generation(job, generate)


if __name__ == "__main__":
    main()
