# NVIDIA H200 NVL, eight to a node: PCIe 5, since NVLink joins only four, and 200 Gb/s of network a GPU.
matches: H200 NVL
memory: 141GiB
half_tflops: 835
fp8_tflops: 1670
fp32_tflops: 60
memory_gb_per_s: 4800
gpus_per_node: 8
link_gb_per_s: 64
network_gb_per_s: 25
host_gb_per_s: 64
