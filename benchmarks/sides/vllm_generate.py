"""W5: vLLM's offline engine on the CPU."""

import os

from job import read_job, time_generation

# vLLM reads these when it is imported.
os.environ |= {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_KVCACHE_SPACE": "2",
    # Its own processes would poll each other on the cores that compute. Unless told, it uses only one thread.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(len(os.sched_getaffinity(0))),
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}


def main() -> None:
    from vllm import LLM, SamplingParams

    job = read_job()
    engine = LLM(
        job.model,
        dtype="float32",
        seed=job.seed,
        max_model_len=256,
        generation_config="vllm",
        skip_tokenizer_init=True,
        enable_prefix_caching=True,
        block_size=32,  # The CPU's default of 128 is longer than a prompt, so samples would share nothing.
        enforce_eager=not job.vllm_compile,
    )

    def generate(prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
        sampling = SamplingParams(n=job.samples, max_tokens=new_tokens, ignore_eos=True, detokenize=False)
        outputs = engine.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)
        return [list(sample.token_ids) for output in outputs for sample in output.outputs]

    time_generation(job, generate, engine.reset_prefix_cache)


if __name__ == "__main__":
    main()
