# Running vLLM servers compute the hidden states. Without a url, the run prints the command that starts one.
kind: vllm
url: null # as in http://HOST:8000, or a list of them; a key is read from OPENAI_API_KEY
concurrency: 8 # requests at a time from each rank
prefetch_gb: 2.0 # of host memory on each rank, for states that are fetched ahead; one micro-batch always is
timeout: 120 # seconds for one reply, and again for its file
retries: 5 # after the first try of a request, each on the next server
tolerance: null # relative error of the states in the start-up check; null is 0.001 for a float32 server, else 0.05
