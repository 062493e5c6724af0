name: HuggingFaceTB/SmolLM2-135M-Instruct # a Hugging Face id or a local folder
revision: null # a branch, tag or commit; run.json records the commit used
trust_remote_code: false
