kind: fsdp
