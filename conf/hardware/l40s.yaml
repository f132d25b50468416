# NVIDIA L40S, eight to a node: PCIe 4, and 100 Gb/s of network a GPU.
matches: L40S
memory: 48GB
half_tflops: 362
fp8_tflops: 733
fp32_tflops: 91.6
memory_gb_per_s: 864
gpus_per_node: 8
link_gb_per_s: 32
network_gb_per_s: 12.5
host_gb_per_s: 32
