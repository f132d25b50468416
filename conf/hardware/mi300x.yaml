# AMD Instinct MI300X, eight to a node: seven Infinity Fabric links, and 400 Gb/s of network a GPU.
matches: MI300X
memory: 192GiB
half_tflops: 1300
fp8_tflops: 2610
fp32_tflops: 163.4
memory_gb_per_s: 5300
gpus_per_node: 8
link_gb_per_s: 448
network_gb_per_s: 50
host_gb_per_s: 64
