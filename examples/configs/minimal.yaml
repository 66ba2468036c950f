# warmpath fleet -n 2 --listen 127.0.0.1:8001
# warmpath up --config examples/configs/minimal.yaml
replicas:
  - http://127.0.0.1:8001
  - http://127.0.0.1:8002
