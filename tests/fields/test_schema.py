"""Every field of the config changes something that a test observes."""

from oxjax.config.schema import FIELDS
from tests.fields.test_programs import PAIRS
from tests.helpers import runs_in_ci

# The fields that test_programs.py leaves, under a test that fails if the field is ignored.
OBSERVED = {
    "fields/test_inputs.py": {
        "test_a_new_tokenizer_has_its_kind_size_and_normalisation": "tokenizer: kind vocab_size nfkc",
        "test_each_path_may_name_its_column": "data: paths column",
        "test_a_share_of_the_tokens_is_held_out": "data: val_fraction",
        "test_a_streamed_data_set_leaves_no_copy": "data: streaming",
        "test_batches_are_prepared_ahead": "data: prefetch",
        "test_the_mesh_is_made_of_the_chosen_devices": "mesh: devices",
        "test_the_cpu_can_be_chosen_beside_an_accelerator": "mesh: platform",
        "test_a_benchmark_takes_its_warm_up_steps_and_times_the_others": "bench: warmup iters",
    },
    "fields/test_runs.py": {
        "test_each_action_comes_at_its_own_steps_and_at_the_last": "workdir train: max_steps log: every eval: every "
        "sample: every checkpoint: every keep cpt compile: precompile",
        "test_validation_takes_so_many_tokens_and_masks_the_first_of_each_document": "eval: max_tokens",
        "test_training_masks_documents_only_if_asked": "data: doc_masking",
        "test_a_sample_is_what_generate_gives_with_these_settings": "sample: prompt max_tokens temperature top_k",
        "test_the_export_has_its_type_title_and_licence": "export: dtype model_name license",
        "test_the_seed_draws_the_first_weights": "train: seed",
        "test_each_upload_comes_at_its_own_steps": "hub: model_every checkpoint_every",
    },
    "cli/test_commands.py": {
        "test_headless_prints_only_json_and_the_model_learns": "tst: bag_size phase_fraction",
        "test_the_switch_shifts_the_decay_and_resets_the_optimiser": "tst: alog_shift_at_switch reset_opt_at_switch",
        "test_a_branch_continues_the_state_and_a_new_run_only_the_weights": "init: path checkpoint state",
    },
    "config/test_flags.py": {"test_bench_sweeps_and_profiles": "bench: batch_sizes profile"},
    "data/test_formats.py": {
        "test_data_sets_give_identical_shards_and_take_splits_and_slices": "data: split val_split max_documents",
        "test_every_kind_of_file_gives_identical_shards": "data: separator prepared",
        "test_a_fault_is_named_and_skipped_only_on_request": "data: skip_broken",
    },
    "data/test_loader.py": {
        "test_each_epoch_is_a_new_thorough_shuffle": "data: seed",
        "test_blocks_of_rows_stay_together": "data: shuffle_block_rows",
        "test_sources_mix_by_weight_and_each_has_its_own_epochs": "data: weights",
        "test_each_source_of_a_mixture_gives_its_share_of_the_held_out_end": "data: val_tokens max_train_rows",
    },
    "data/test_pipelines.py": {
        "test_train_makes_what_it_needs_and_names_each_sources_epochs": "tokenizer: path create",
    },
    "data/test_preprocess.py": {
        "test_every_document_and_token_is_accounted_for": "data: clean deduplicate min_chars min_tokens val_paths",
        "test_nothing_is_filtered_unless_asked": "data: parse_special",
        "test_the_sample_is_bounded_spread_out_and_clear_of_the_held_out_end": "tokenizer: sample_bytes",
    },
    "data/test_tokenizer.py": {
        "test_special_tokens_and_the_chat_template_reach_transformers": "tokenizer: special_tokens chat_template",
    },
    "diloco/test_protocol.py": {
        "test_the_outer_step_is_upstreams": "diloco: outer_nesterov",
        "test_a_delta_is_rounded_and_the_weights_are_not": "diloco: delta_dtype outer_lr outer_momentum",
        "test_a_successor_takes_over_with_the_stored_momentum": "diloco: outer_state_rounds lease_ttl_s",
        "test_a_lease_that_is_renewed_stays_unless_it_is_forced": "diloco: lease_beat_s force_leader",
        "test_a_worker_that_may_not_lead_says_what_it_waits_for": "diloco: is_leader",
        "test_quorum_and_grace": "diloco: n_workers worker_id min_workers quorum_grace_s",
        "test_an_outlier_is_judged_by_the_lower_median": "diloco: outlier_factor",
        "test_old_rounds_and_history_are_dropped": "diloco: keep_rounds squash_every_rounds",
        "test_another_run_is_refused_until_the_store_is_reset": "diloco: reset_support",
        "test_a_store_that_is_away_is_asked_again_at_each_poll": "diloco: poll_s",
    },
    "diloco/test_workers.py": {
        "test_validation_checkpoint_and_export_are_of_the_published_weights": "diloco: enabled inner_steps local_dir",
        "test_a_worker_on_an_empty_machine_joins_after_the_switch": "diloco: opt_snapshot_rounds ramp_steps",
        "test_the_leader_samples_and_uploads_the_model_and_no_checkpoint": "diloco: og_push_rounds sample_every_rounds",
        "test_three_processes_finish_with_a_killed_leader_garbage_and_a_late_joiner": "diloco: transport "
        "support_repo_id",
    },
    "exports/test_presets.py": {"test_the_cards_code_runs_a_named_class_that_draws_only_tokens": "export: arch_name"},
    "exports/test_publishing.py": {
        "test_the_card_and_the_metadata_tell_of_this_step_and_of_no_path": "export: meta_extra",
        "test_shards_come_and_go_and_what_the_user_wrote_stays": "export: max_shard_bytes",
        "test_each_switch_leaves_out_its_files": "export: auto_map tokenizer_files write_modeling_files "
        "write_tokenizer_files write_generation_config write_readme write_training_meta",
    },
    "importing/test_continuing.py": {
        "test_from_a_hub_id_it_starts_at_the_models_loss_and_resumes_without_it": "init: architecture",
    },
    "layers/test_model.py": {"test_initial_distributions_whatever_the_mesh": "model: init_std"},
    "runs/test_crashes.py": {
        "test_saves_go_by_time": "checkpoint: every_minutes",
        "test_the_decay_is_fitted_into_a_time_limit_across_a_restart": "train: max_minutes",
    },
    "runs/test_hub.py": {
        "test_a_hub_that_is_down_costs_only_the_uploads": "hub: repo push private",
        "test_auto_takes_the_later_checkpoint_and_remote_always_the_hubs": "hub: resume",
    },
    "training/test_runs.py": {
        "test_length": "train: max_tokens epochs batch_per_device mesh: data",
        "test_without_compiling_the_losses_are_the_same": "compile: enabled fallback_to_eager",
    },
    "training/test_step.py": {
        "test_four_devices_equal_one": "mesh: fsdp tensor expert",
        "test_training_through_the_interpreted_kernels_gives_the_chunked_losses": "kernels",
    },
    "watching/test_dashboards.py": {"test_a_real_run_that_crashes_and_resumes": "log: tensorboard wandb_project"},
}
TESTS = {f"{file}::{name}": words for file, tests in OBSERVED.items() for name, words in tests.items()}


def fields_in(words):
    section = ""
    for word in words.split():
        if word.endswith(":"):
            section = word.replace(":", ".")
        else:
            yield section + word


def test_every_field_has_its_test():
    """A new field fails here until it is in `PAIRS` or `OBSERVED`."""
    assert {*PAIRS, *(name for words in TESTS.values() for name in fields_in(words))} == FIELDS.keys()


def test_the_named_tests_exist_and_run_in_ci():
    assert [test for test in TESTS if not runs_in_ci(test)] == []
