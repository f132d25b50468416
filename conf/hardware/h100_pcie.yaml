# NVIDIA H100 PCIe and H800 PCIe, eight to a node without NVLink: PCIe 5, and 100 Gb/s of network a GPU.
matches: (H100|H800) PCIe
memory: 80GiB
half_tflops: 756
fp8_tflops: 1513
fp32_tflops: 51
memory_gb_per_s: 2000
gpus_per_node: 8
link_gb_per_s: 64
network_gb_per_s: 12.5
host_gb_per_s: 64
