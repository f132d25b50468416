# NVIDIA B200, in nodes like the DGX B200: NVLink 5, and 400 Gb/s of network a GPU.
matches: B200
memory: 180GiB
half_tflops: 2250
fp8_tflops: 4500
fp32_tflops: 75
memory_gb_per_s: 7700
gpus_per_node: 8
link_gb_per_s: 900
network_gb_per_s: 50
host_gb_per_s: 64
