"""The builtin operators: their codes, and the fields of their options."""

# In the order of their codes, from 0.
BUILTINS = """
    ADD AVERAGE_POOL_2D CONCATENATION CONV_2D DEPTHWISE_CONV_2D DEPTH_TO_SPACE DEQUANTIZE
    EMBEDDING_LOOKUP FLOOR FULLY_CONNECTED HASHTABLE_LOOKUP L2_NORMALIZATION L2_POOL_2D
    LOCAL_RESPONSE_NORMALIZATION LOGISTIC LSH_PROJECTION LSTM MAX_POOL_2D MUL RELU RELU_N1_TO_1
    RELU6 RESHAPE RESIZE_BILINEAR RNN SOFTMAX SPACE_TO_DEPTH SVDF TANH CONCAT_EMBEDDINGS SKIP_GRAM
    CALL CUSTOM EMBEDDING_LOOKUP_SPARSE PAD UNIDIRECTIONAL_SEQUENCE_RNN GATHER BATCH_TO_SPACE_ND
    SPACE_TO_BATCH_ND TRANSPOSE MEAN SUB DIV SQUEEZE UNIDIRECTIONAL_SEQUENCE_LSTM STRIDED_SLICE
    BIDIRECTIONAL_SEQUENCE_RNN EXP TOPK_V2 SPLIT LOG_SOFTMAX DELEGATE BIDIRECTIONAL_SEQUENCE_LSTM
    CAST PRELU MAXIMUM ARG_MAX MINIMUM LESS NEG PADV2 GREATER GREATER_EQUAL LESS_EQUAL SELECT SLICE
    SIN TRANSPOSE_CONV SPARSE_TO_DENSE TILE EXPAND_DIMS EQUAL NOT_EQUAL LOG SUM SQRT RSQRT SHAPE POW
    ARG_MIN FAKE_QUANT REDUCE_PROD REDUCE_MAX PACK LOGICAL_OR ONE_HOT LOGICAL_AND LOGICAL_NOT UNPACK
    REDUCE_MIN FLOOR_DIV REDUCE_ANY SQUARE ZEROS_LIKE FILL FLOOR_MOD RANGE RESIZE_NEAREST_NEIGHBOR
    LEAKY_RELU SQUARED_DIFFERENCE MIRROR_PAD ABS SPLIT_V UNIQUE CEIL REVERSE_V2 ADD_N GATHER_ND COS
    WHERE RANK ELU REVERSE_SEQUENCE MATRIX_DIAG QUANTIZE MATRIX_SET_DIAG ROUND HARD_SWISH IF WHILE
    NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 SCATTER_ND SELECT_V2 DENSIFY SEGMENT_SUM
    BATCH_MATMUL PLACEHOLDER_FOR_GREATER_OP_CODES CUMSUM CALL_ONCE BROADCAST_TO RFFT2D CONV_3D IMAG
    REAL COMPLEX_ABS HASHTABLE HASHTABLE_FIND HASHTABLE_IMPORT HASHTABLE_SIZE REDUCE_ALL
    CONV_3D_TRANSPOSE VAR_HANDLE READ_VARIABLE ASSIGN_VARIABLE BROADCAST_ARGS RANDOM_STANDARD_NORMAL
    BUCKETIZE RANDOM_UNIFORM MULTINOMIAL GELU DYNAMIC_UPDATE_SLICE RELU_0_TO_1 UNSORTED_SEGMENT_PROD
    UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_SUM ATAN2 UNSORTED_SEGMENT_MIN SIGN BITCAST BITWISE_XOR
    RIGHT_SHIFT STABLEHLO_LOGISTIC STABLEHLO_ADD STABLEHLO_DIVIDE STABLEHLO_MULTIPLY
    STABLEHLO_MAXIMUM STABLEHLO_RESHAPE STABLEHLO_CLAMP STABLEHLO_CONCATENATE
    STABLEHLO_BROADCAST_IN_DIM STABLEHLO_CONVOLUTION STABLEHLO_SLICE STABLEHLO_CUSTOM_CALL
    STABLEHLO_REDUCE STABLEHLO_ABS STABLEHLO_AND STABLEHLO_COSINE STABLEHLO_EXPONENTIAL
    STABLEHLO_FLOOR STABLEHLO_LOG STABLEHLO_MINIMUM STABLEHLO_NEGATE STABLEHLO_OR STABLEHLO_POWER
    STABLEHLO_REMAINDER STABLEHLO_RSQRT STABLEHLO_SELECT STABLEHLO_SUBTRACT STABLEHLO_TANH
    STABLEHLO_SCATTER STABLEHLO_COMPARE STABLEHLO_CONVERT STABLEHLO_DYNAMIC_SLICE
    STABLEHLO_DYNAMIC_UPDATE_SLICE STABLEHLO_PAD STABLEHLO_IOTA STABLEHLO_DOT_GENERAL
    STABLEHLO_REDUCE_WINDOW STABLEHLO_SORT STABLEHLO_WHILE STABLEHLO_GATHER STABLEHLO_TRANSPOSE
    DILATE STABLEHLO_RNG_BIT_GENERATOR REDUCE_WINDOW STABLEHLO_COMPOSITE STABLEHLO_SHIFT_LEFT
    STABLEHLO_CBRT STABLEHLO_CASE
"""

CIRCLE_BUILTINS = {
    -2: "INSTANCE_NORM",
    -3: "BCQ_FULLY_CONNECTED",
    -4: "BCQ_GATHER",
    -5: "GRU",
    -6: "RMS_NORM",
    -7: "ROPE",
    -8: "RUN_MODEL",
    -9: "ATTENTION",
}

_ACTIVATION = "fused_activation_function:Activation"
_ASYMMETRIC = "asymmetric_quantize_inputs:bool"
_WINDOW = "padding:Padding stride_w:int stride_h:int"
_DILATION = "dilation_w_factor:int=1 dilation_h_factor:int=1"
_BIAS = "quantized_bias_type:TensorType"
_LSTM = f"{_ACTIVATION} cell_clip:float proj_clip:float"
_RESIZE = "align_corners:bool half_pixel_centers:bool"
_LOOP = "cond_subgraph_index:int body_subgraph_index:int"

# A member of the options union: the operators that take it, and its fields.
# Members that have no fields are left out.
OPTIONS = {
    1: ("CONV_2D", f"{_WINDOW} {_ACTIVATION} {_DILATION} {_BIAS}"),
    2: ("DEPTHWISE_CONV_2D", f"{_WINDOW} depth_multiplier:int {_ACTIVATION} {_DILATION}"),
    3: (
        "CONCAT_EMBEDDINGS",
        "num_channels:int num_columns_per_channel:[int] embedding_dim_per_channel:[int]",
    ),
    4: ("LSH_PROJECTION", "type:Projection"),
    5: (
        "AVERAGE_POOL_2D MAX_POOL_2D L2_POOL_2D",
        f"{_WINDOW} filter_width:int filter_height:int {_ACTIVATION}",
    ),
    6: ("SVDF", f"rank:int {_ACTIVATION} {_ASYMMETRIC}"),
    7: ("RNN", f"{_ACTIVATION} {_ASYMMETRIC}"),
    8: (
        "FULLY_CONNECTED",
        f"{_ACTIVATION} weights_format:WeightsFormat keep_num_dims:bool {_ASYMMETRIC} {_BIAS} "
        "quant_spec:bytes",
    ),
    9: ("SOFTMAX", "beta:float"),
    10: ("CONCATENATION", f"axis:int {_ACTIVATION}"),
    11: ("ADD", f"{_ACTIVATION} pot_scale_int16:bool=1"),
    12: ("L2_NORMALIZATION", _ACTIVATION),
    13: ("LOCAL_RESPONSE_NORMALIZATION", "radius:int bias:float alpha:float beta:float"),
    14: ("LSTM", f"{_LSTM} kernel_type:LSTMKernel {_ASYMMETRIC}"),
    15: ("RESIZE_BILINEAR", f"_ _ {_RESIZE}"),
    16: ("CALL", "subgraph:uint"),
    17: ("RESHAPE", "new_shape:[int]"),
    18: ("SKIP_GRAM", "ngram_size:int max_skip_size:int include_all_ngrams:bool"),
    19: ("SPACE_TO_DEPTH", "block_size:int"),
    20: ("EMBEDDING_LOOKUP_SPARSE", "combiner:Combiner"),
    21: ("MUL", _ACTIVATION),
    23: ("GATHER", "axis:int batch_dims:int"),
    27: ("MEAN SUM REDUCE_PROD REDUCE_MAX REDUCE_MIN REDUCE_ANY REDUCE_ALL", "keep_dims:bool"),
    28: ("SUB", f"{_ACTIVATION} pot_scale_int16:bool=1"),
    29: ("DIV", _ACTIVATION),
    30: ("SQUEEZE", "squeeze_dims:[int]"),
    31: ("UNIDIRECTIONAL_SEQUENCE_RNN", f"time_major:bool {_ACTIVATION} {_ASYMMETRIC}"),
    32: (
        "STRIDED_SLICE",
        "begin_mask:int end_mask:int ellipsis_mask:int new_axis_mask:int shrink_axis_mask:int "
        "offset:bool",
    ),
    35: ("SPLIT", "num_splits:int"),
    37: ("CAST", "in_data_type:TensorType out_data_type:TensorType"),
    40: ("ARG_MAX", "output_type:TensorType"),
    49: ("TRANSPOSE_CONV", f"{_WINDOW} {_ACTIVATION} {_BIAS}"),
    50: ("SPARSE_TO_DENSE", "validate_indices:bool"),
    55: ("SHAPE", "out_type:TensorType"),
    57: ("ARG_MIN", "output_type:TensorType"),
    58: ("FAKE_QUANT", "min:float max:float num_bits:int narrow_range:bool"),
    59: ("PACK", "values_count:int axis:int"),
    61: ("ONE_HOT", "axis:int"),
    64: ("UNPACK", "num:int axis:int"),
    69: (
        "BIDIRECTIONAL_SEQUENCE_LSTM",
        f"{_LSTM} merge_outputs:bool time_major:bool=1 {_ASYMMETRIC}",
    ),
    70: (
        "BIDIRECTIONAL_SEQUENCE_RNN",
        f"time_major:bool {_ACTIVATION} merge_outputs:bool {_ASYMMETRIC}",
    ),
    71: (
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        f"{_LSTM} time_major:bool {_ASYMMETRIC} diagonal_recurrent_tensors:bool",
    ),
    74: ("RESIZE_NEAREST_NEIGHBOR", _RESIZE),
    75: ("LEAKY_RELU", "alpha:float"),
    77: ("MIRROR_PAD", "mode:MirrorMode"),
    79: ("SPLIT_V", "num_splits:int"),
    80: ("UNIQUE", "idx_out_type:TensorType=2"),
    87: ("REVERSE_SEQUENCE", "seq_dim:int batch_dim:int"),
    92: ("IF", "then_subgraph_index:int else_subgraph_index:int"),
    93: ("WHILE", _LOOP),
    94: ("DEPTH_TO_SPACE", "block_size:int"),
    101: ("BATCH_MATMUL", f"adj_x:bool adj_y:bool {_ASYMMETRIC}"),
    102: ("CUMSUM", "exclusive:bool reverse:bool"),
    103: ("CALL_ONCE", "init_subgraph_index:int"),
    106: (
        "CONV_3D CONV_3D_TRANSPOSE",
        f"padding:Padding stride_d:int stride_w:int stride_h:int {_ACTIVATION} "
        f"dilation_d_factor:int=1 {_DILATION}",
    ),
    107: ("HASHTABLE", "table_id:int key_dtype:TensorType value_dtype:TensorType"),
    111: ("VAR_HANDLE", "container:string shared_name:string"),
    114: ("RANDOM_STANDARD_NORMAL RANDOM_UNIFORM MULTINOMIAL", "seed:long seed2:long"),
    115: ("BUCKETIZE", "boundaries:[float]"),
    116: ("GELU", "approximate:bool"),
    # Circle's own.
    249: ("ROPE", "mode:RoPEMode"),
    250: ("RMS_NORM", "epsilon:float"),
    251: ("GRU", f"{_ACTIVATION} return_sequences:bool time_major:bool"),
    254: ("INSTANCE_NORM", f"epsilon:float {_ACTIVATION}"),
}

# The format's second union, begun when the first was half full.
OPTIONS_2 = {
    1: ("STABLEHLO_CONCATENATE", "dimension:long"),
    2: ("STABLEHLO_BROADCAST_IN_DIM", "broadcast_dimensions:[long]"),
    3: ("STABLEHLO_SLICE", "start_indices:[long] limit_indices:[long] strides:[long]"),
    4: (
        "STABLEHLO_CONVOLUTION",
        """window_strides:[long] padding:[long] lhs_dilation:[long] rhs_dilation:[long]
        window_reversal:[bool] input_batch_dimension:long input_feature_dimension:long
        input_spatial_dimensions:[long] kernel_input_feature_dimension:long
        kernel_output_feature_dimension:long kernel_spatial_dimensions:[long]
        output_batch_dimension:long output_feature_dimension:long output_spatial_dimensions:[long]
        feature_group_count:long batch_group_count:long precision_config:[Precision]""",
    ),
    5: (
        "STABLEHLO_CUSTOM_CALL",
        """call_target_name:string has_side_effect:bool backend_config:string api_version:int
        called_computations:[int] custom_attributes:bytes""",
    ),
    6: ("STABLEHLO_REDUCE", "dimensions:[long] body_subgraph_index:int"),
    7: (
        "STABLEHLO_SCATTER",
        """indices_are_sorted:bool update_window_dims:[long] inserted_window_dims:[long]
        scatter_dims_to_operand_dims:[long] index_vector_dim:long unique_indices:bool
        update_computation_subgraph_index:int""",
    ),
    8: ("STABLEHLO_COMPARE", "comparison_direction:Comparison compare_type:ComparisonType"),
    9: ("STABLEHLO_DYNAMIC_SLICE", "slice_sizes:[long]"),
    10: (
        "STABLEHLO_PAD",
        "edge_padding_low:[long] edge_padding_high:[long] interior_padding:[long]",
    ),
    11: ("STABLEHLO_IOTA", "iota_dimension:long"),
    12: (
        "STABLEHLO_DOT_GENERAL",
        """lhs_batching_dimensions:[long] rhs_batching_dimensions:[long]
        lhs_contracting_dimensions:[long] rhs_contracting_dimensions:[long]
        precision_config:[Precision]""",
    ),
    13: (
        "STABLEHLO_REDUCE_WINDOW",
        """window_dimensions:[long] window_strides:[long] base_dilations:[long]
        window_dilations:[long] padding:[long] body_subgraph_index:int""",
    ),
    14: ("STABLEHLO_SORT", "dimension:long is_stable:bool comparator_subgraph_index:int"),
    15: ("STABLEHLO_WHILE", _LOOP),
    16: (
        "STABLEHLO_GATHER",
        """offset_dims:[long] collapsed_slice_dims:[long] start_index_map:[long]
        index_vector_dim:long slice_sizes:[long] indices_are_sorted:bool""",
    ),
    17: ("STABLEHLO_TRANSPOSE", "permutation:[long]"),
    19: ("STABLEHLO_RNG_BIT_GENERATOR", "algorithm:RngAlgorithm"),
    20: ("REDUCE_WINDOW", "reduce_function:ReduceFunction"),
    21: (
        "STABLEHLO_COMPOSITE",
        """name:string decomposition_subgraph_index:int composite_attributes:bytes
        composite_attributes_format:OptionsFormat version:int""",
    ),
    23: ("STABLEHLO_CASE", "branch_subgraph_indices:[int]"),
}
