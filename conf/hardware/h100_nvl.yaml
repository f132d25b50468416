# NVIDIA H100 NVL, eight to a node: PCIe 5, since NVLink joins only pairs, and 100 Gb/s of network a GPU.
matches: H100 NVL
memory: 94GiB
half_tflops: 835
fp8_tflops: 1670
fp32_tflops: 60
memory_gb_per_s: 3900
gpus_per_node: 8
link_gb_per_s: 64
network_gb_per_s: 12.5
host_gb_per_s: 64
