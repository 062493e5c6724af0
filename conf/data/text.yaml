_target_: text
path: null  # a file, folder, glob or hf:NAME[:CONFIG][@SPLIT], or a list of them; null takes the built-in data
mix: {}  # in place of path, named sources: data.mix.NAME.path=FILE data.mix.NAME.weight=2
limit: ${demo:220,null}  # train on only the first records, of each source
builtin: auto  # passages, instructions or preferences; auto takes preferences for pairs, else passages

eval_path: null  # evaluate on this instead of a held-out share of path
eval_fraction: ${demo:0.125,0.05}  # the share of path held out; 0 means no evaluation
eval_sets: {}  # further held-out data, reported as eval/NAME/...: data.eval_sets.NAME=FILE
eval_max_examples: 64  # of each source or set; null means no cap

max_length: 1024  # tokens per example, or per side of a pair
overlong: split  # split (plain text into windows; truncate the rest), truncate, drop or refuse
skip_broken: false  # skip and count broken records instead of stopping

use_template: true  # false formats chats as plain text even if the model has a chat template
template_args: {}  # variables for the chat template, as in +data.template_args.enable_thinking=false
template_date: null  # such as 2025-01-31, for a template that shows the date; null means the day the run began
rewritten_turns: skip  # turns that the template rewrites once later ones follow: skip and count, or split off as examples

file_type: auto  # json, csv, text, parquet or arrow, where a file's name does not say
encoding: null  # such as cp1252; null detects UTF-8, UTF-16 and UTF-32; a byte-order mark overrides it

format: auto  # tokens, preference, messages, prompt_completion or text, for records that fit several
ignore_fields: []  # fields that are not to be read or listed
fields:  # your names for these fields, where they are not recognised
  text: null
  messages: null
  system: null
  prompt: null
  context: null  # appended to the prompt
  completion: null
  chosen: null
  rejected: null
  tools: null
  input_ids: null
  labels: null
  loss_mask: null

cache_dir: null  # null means $HARNESS_CACHE, else $XDG_CACHE_HOME/lockstep, else ~/.cache/lockstep
workers: null  # processes that tokenise; null means one per 8 MB of files, up to one per core
