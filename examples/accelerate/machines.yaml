# Two machines with one GPU each. On each, launch with its own --machine_rank (0 or 1), and with the first one's
# --main_process_ip. num_processes counts the GPUs of all machines.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: "no"
num_machines: 2
num_processes: 2
main_process_port: 29500
rdzv_backend: static
same_network: true
