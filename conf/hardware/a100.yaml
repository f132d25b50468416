# NVIDIA A100 SXM 80 GB, in nodes like the DGX A100: NVLink 3, and 200 Gb/s of network a GPU.
matches: A100
memory: 80GiB
half_tflops: 312
fp32_tflops: 19.5
memory_gb_per_s: 2039
gpus_per_node: 8
link_gb_per_s: 300
network_gb_per_s: 25
host_gb_per_s: 32
