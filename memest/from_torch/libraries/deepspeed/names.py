"""The names of DeepSpeed that memest needs."""

from __future__ import annotations

from memest.patching.library import Library, Names

DEEPSPEED = Library(
    "deepspeed",
    "0.16 to 0.20",
    Names("deepspeed", "DeepSpeedEngine._take_model_step DeepSpeedEngine.zero_offload_param"),
    Names("deepspeed", "DeepSpeedEngine._get_mp_rank_zero_checkpoint_names"),
    Names("deepspeed.runtime.zero.stage3", "fp32_partitioned_groups_flat ds_tensor", of_instances=True),
    Names("deepspeed.runtime.zero.stage_1_and_2", "single_partition_of_fp32_groups", of_instances=True),
    Names("deepspeed.runtime.zero.stage3", "DeepSpeedZeroOptimizer_Stage3._has_inf_or_nan"),
    Names("deepspeed.accelerator.real_accelerator", "ds_accelerator"),
    Names("deepspeed.accelerator.cuda_accelerator", "CUDA_Accelerator.available_memory"),
    Names("deepspeed.comm.comm", "mpi_discovery"),
    Names("deepspeed.ops.op_builder.builder", "OpBuilder.load"),
)
