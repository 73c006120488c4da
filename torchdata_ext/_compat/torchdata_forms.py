"""The methods that importing torchdata adds to every pipe, so that using one can import it."""

import re

FUNCTIONAL_FORMS = frozenset(
    re.findall(
        r"\w+",
        """add_index async_map_batches bucketbatch check_hash cycle dataframe decompress drop end_caching
        enumerate extract flatmap flatten fullsync header in_batch_shuffle in_memory_cache lines_to_paragraphs
        list_files_by_ais list_files_by_fsspec list_files_by_iopath list_files_by_s3 load_files_by_ais
        load_files_by_s3 load_from_bz2 load_from_rar load_from_tar load_from_tfrecord load_from_xz
        load_from_zip load_parquet_as_df map_batches max_token_bucketize memory_cell mux_longest on_disk_cache
        open_files_by_fsspec open_files_by_iopath parse_csv parse_csv_as_dict parse_json_files pin_memory
        prefetch random_split read_from_gdrive read_from_http read_from_remote readlines repeat
        round_robin_demux rows2columnar save_by_fsspec save_by_iopath save_to_disk set_length shard_expand
        sharding_round_robin_dispatch shuffled_flatmap slice threadpool_map to_iter_datapipe to_map_datapipe
        unzip webdataset zip_longest zip_with_iter zip_with_map""",
    )
)
