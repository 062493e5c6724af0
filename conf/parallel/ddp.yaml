kind: ddp
