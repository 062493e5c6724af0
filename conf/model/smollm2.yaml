name: HuggingFaceTB/SmolLM2-135M-Instruct # a Hugging Face id or a local folder
revision: null # a branch, tag or commit; run.json records the commit used
trust_remote_code: false
tokenizer: null # another model's tokeniser, as an id or a folder
chat_template: null # a Jinja file, or a model whose template and its tokens are taken
added_tokens: [] # further tokens, as in "model.added_tokens=['<think>','</think>']"
