"""LoRA and parallel layers, gated_scan and rms_norm."""
