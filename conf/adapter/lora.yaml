# The model is frozen, in train.precision, and only a low-rank adapter is trained, saved and exported.
kind: lora
rank: 16
alpha: 32 # the adapter's output is scaled by alpha / rank
target_modules: null # as in [q_proj,v_proj]; null is every linear layer of the decoder layers but the routers
target_parameters: [] # stacked experts, as in [experts.gate_up_proj,experts.down_proj]
dropout: 0.0 # must be 0: a rank's own random stream would make the result depend on the layout
warm_start: null # an adapter in peft's format, as a folder, a run or a Hugging Face id; it sets the keys above
