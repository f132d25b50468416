# NVIDIA H200 SXM, in nodes like the DGX H200: NVLink 4, and 400 Gb/s of network a GPU.
matches: H200
memory: 141GiB
half_tflops: 989
fp8_tflops: 1979
fp32_tflops: 67
memory_gb_per_s: 4800
gpus_per_node: 8
link_gb_per_s: 450
network_gb_per_s: 50
host_gb_per_s: 64
