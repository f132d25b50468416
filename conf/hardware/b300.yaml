# NVIDIA B300, in nodes like the DGX B300: NVLink 5, and 800 Gb/s of network a GPU.
matches: B300
memory: 288GB
half_tflops: 2250
fp8_tflops: 4500
fp32_tflops: 75
memory_gb_per_s: 7700
gpus_per_node: 8
link_gb_per_s: 900
network_gb_per_s: 100
host_gb_per_s: 64
