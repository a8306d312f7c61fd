"""The forward pass: a stem, up to two blocks and a head. Between them, `net` is [batch, 4]."""

from .draws import under

ACTIVATION = "<<tf.tanh|tf.tanh|tf.nn.relu|tf.nn.elu|tf.nn.softplus|tf.sigmoid|tf.nn.leaky_relu|tf.nn.swish>>"
CELL = (
    "<<tf.nn.rnn_cell.LSTMCell(4)|tf.nn.rnn_cell.GRUCell(4)|tf.nn.rnn_cell.BasicRNNCell(4)"
    "|tf.nn.rnn_cell.BasicRNNCell(4)|tf.nn.rnn_cell.BasicLSTMCell(4, forget_bias=0.5)"
    "|tf.nn.rnn_cell.LSTMCell(3, use_peepholes=True, cell_clip=0.5, num_proj=4)"
    "|tf.contrib.rnn.LSTMBlockCell(4)"
    "|tf.nn.rnn_cell.MultiRNNCell([tf.nn.rnn_cell.BasicRNNCell(n) for n in (2, 4)])>>"
)
LENGTHS = '<<|, sequence_length=features["length"]>>'

# Their gradients are sparse.
EMBEDDINGS = {
    "embedding": """
        table = tf.get_variable("table", [9, 4]<<||, partitioner=tf.fixed_size_partitioner(2)>>)
        net = tf.nn.embedding_lookup(table, features["ids"]<<||, max_norm=0.7>>)
        net = tf.<<reduce_mean|reduce_sum>>(net, 1) + features["x"]
    """,
    "keras_embedding": """
        layer = tf.keras.layers.Embedding(9, 4, embeddings_initializer=seeded(SEED)<<|, mask_zero=True>>)
        net = tf.reduce_sum(layer(features["ids"]), 1)
    """,
    "sparse_embedding": """
        at = tf.where(tf.sequence_mask(features["length"], 3))
        ids = tf.SparseTensor(at, tf.gather_nd(features["ids"], at), tf.shape(features["ids"], out_type=tf.int64))
        table = tf.get_variable("table", [9, 4])
        net = tf.nn.embedding_lookup_sparse(table, ids, None, combiner="<<mean|sum|sqrtn>>")
        net = tf.reshape(net, [-1, 4])
    """,
    "tied_embedding": """
        table = tf.get_variable("table", [9, 4])
        net = tf.gather(table, features["ids"][:, 0]) + features["x"]
        net += tf.matmul(tf.nn.softmax(tf.matmul(net, table, transpose_b=True)), table)
    """,
    "embedding_in_loop": """
        table = tf.get_variable("table", [9, 4])
        _, net = tf.while_loop(
            lambda i, net: i < 3,
            lambda i, net: (i + 1, tf.tanh(net + tf.gather(table, features["ids"][:, i]))),
            (0, features["x"]))
    """,
    "embedding_in_cond": """
        table = tf.get_variable("table", [9, 4])
        net = tf.cond(
            features["x"][0, 0] > 0,
            lambda: features["x"] + tf.gather(table, features["ids"][:, 0]),
            lambda: features["x"]<<| * tf.gather(table, features["ids"][:, 1])>>)
    """,
    "lookup_table": """
        words = ["ant", "bee", "cat"]
        <<index = tf.contrib.lookup.index_table_from_tensor(words, num_oov_buckets=2)|pairs = tf.lookup.KeyValueTensorInitializer(words, tf.constant([2, 0, 1], tf.int64))
        index = tf.lookup.<<StaticHashTable(pairs, 3)|StaticVocabularyTable(pairs, 2)>>>>
        net = tf.gather(tf.get_variable("table", [5, 4]), index.lookup(features["word"])) + features["x"]
    """,
    "feature_columns": """
        columns = tf.feature_column
        word = columns.<<categorical_column_with_hash_bucket("word", 7)|categorical_column_with_vocabulary_list("word", ["ant", "bee"], num_oov_buckets=1)>>
        net = columns.input_layer({"word": features["word"], "x": features["x"]}, [
            columns.embedding_column(word, 2, initializer=seeded(SEED)),
            <<columns.numeric_column("x", 4)|columns.bucketized_column(columns.numeric_column("x", 4), [0.0])|columns.indicator_column(word)>>])
        net = tf.layers.dense(net, 4)
    """,
}
RECURRENCES = {
    "dynamic_rnn": f"""
        cell = {CELL}
        outputs, _ = tf.nn.dynamic_rnn(cell, features["series"]{LENGTHS}, dtype=tf.float32)
        net = tf.reduce_sum(outputs, 1)
    """,
    "rnn_state": f"""
        cell = {CELL}
        series = tf.transpose(features["series"], [1, 0, 2])
        _, state = tf.nn.dynamic_rnn(cell, series{LENGTHS}, dtype=tf.float32, time_major=True)
        net = tf.nest.flatten(state)[-1]
    """,
    "static_rnn": f"""
        cell = tf.nn.rnn_cell.<<BasicRNNCell|GRUCell|LSTMCell>>(4)
        series = tf.unstack(features["series"][:, :2], axis=1)
        outputs, _ = tf.nn.static_rnn(cell, series{LENGTHS}, dtype=tf.float32)
        net = tf.add_n(outputs)
    """,
    "bidirectional_rnn": f"""
        cells = [tf.nn.rnn_cell.BasicRNNCell(2) for _ in range(2)]
        _, states = tf.nn.bidirectional_dynamic_rnn(*cells, features["series"]{LENGTHS}, dtype=tf.float32)
        net = tf.concat(states, 1)
    """,
    "keras_rnn": """
        layer = tf.keras.layers.<<LSTM|GRU|SimpleRNN>>(
            4, kernel_initializer=seeded(SEED), recurrent_initializer=seeded(SEED)<<|, go_backwards=True>>)
        net = layer(features["series"]<<||, mask=tf.sequence_mask(features["length"], 3)>>)
    """,
    "scan": """
        mix, recur = tf.get_variable("mix", [2, 4]), tf.get_variable("recur", [4, 4])
        net = tf.<<scan|foldl>>(
            lambda state, row: tf.tanh(tf.matmul(row, mix) + tf.matmul(state, recur)),
            tf.transpose(features["series"], [1, 0, 2]), features["x"])
        net = net[-1] if net.shape.ndims == 3 else net
    """,
}
FEEDFORWARD = {
    "plain": 'net = features["x"]',
    "linear": 'net = tf.matmul(features["x"], tf.get_variable("w", [4, 4]))',
    "conv2d": f"""
        net = tf.layers.conv2d(features["image"], 4, <<2|3>>, <<1|1|2>>, "same", use_bias=False)
        <<|net = tf.layers.batch_normalization(net, momentum=0.8, training=training<<|, fused=False|, epsilon=1e-5>>)>>
        net = tf.layers.<<max|average>>_pooling2d({ACTIVATION}(net), 2, 2)
        net = tf.reduce_mean(net, [1, 2])
    """,
    "conv1d": f"""
        layer = <<tf.layers|tf.keras.layers>>.Conv1D(4, 2, padding="<<same|valid>>", kernel_initializer=seeded(SEED))
        net = tf.reduce_<<mean|max>>({ACTIVATION}(layer(features["series"])), 1)
    """,
    "attention": """
        keys = tf.layers.dense(features["series"], 4)
        scores = tf.einsum("btd,bd->bt", keys, features["x"])
        scores -= 10000.0 * (1 - tf.sequence_mask(features["length"], 3, tf.float32))
        net = tf.matmul(tf.nn.softmax(scores)[:, None], keys)[:, 0]
    """,
}
BLOCKS = {
    "dense": f"net = tf.layers.dense(net, 4, {ACTIVATION})",
    "residual": f"net += tf.layers.dense(net, 4, {ACTIVATION}, use_bias=False)",
    "keras_dense": """
        layer = tf.keras.layers.Dense(
            4, "<<tanh|relu|softsign|hard_sigmoid|selu>>", kernel_initializer=seeded(SEED)<<|, kernel_regularizer=tf.keras.regularizers.l1_l2(0.01, 0.02)>>)
        net = layer(net)
        for penalty in layer.losses:
            tf.losses.add_loss(penalty, tf.GraphKeys.REGULARIZATION_LOSSES)
    """,
    "regularizer": """
        penalty = <<tf.contrib.layers.l2_regularizer(0.05)|tf.keras.regularizers.l2(0.02)|lambda w: 0.05 * tf.nn.l2_loss(w)>>
        net = tf.layers.dense(net, 4, tf.tanh, kernel_regularizer=penalty)
    """,
    "constraint": """
        limit = <<lambda w: tf.clip_by_value(w, -0.4, 0.4)|lambda w: tf.clip_by_norm(w, 1.0)|tf.keras.constraints.MaxNorm(0.6)|tf.keras.constraints.UnitNorm()>>
        net = <<tf.layers|tf.keras.layers>>.Dense(4, tf.tanh, kernel_initializer=seeded(SEED), kernel_constraint=limit)(net)
    """,
    "shared_weights": """
        for _ in range(2):
            net = tf.layers.dense(net, 4, tf.tanh, name="shared", reuse=tf.AUTO_REUSE)
    """,
    "batch_norm": """
        net = tf.layers.batch_normalization(
            net, momentum=0.8, epsilon=0.01, training=<<training|training|tf.constant(training)>><<||, scale=False|, renorm=True>>)
    """,
    "keras_batch_norm": """
        layer = tf.keras.layers.BatchNormalization(momentum=0.7, epsilon=0.01<<||, trainable=False>>)
        net = layer(net, training=training)
        for update in layer.updates:
            tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, update)
    """,
    "slim_batch_norm": """
        net = tf.contrib.layers.batch_norm(
            net, decay=0.8, epsilon=0.01, is_training=training<<|, updates_collections=None|, zero_debias_moving_mean=True|, scale=True, fused=False>>)
    """,
    "running_mean": """
        mean = tf.get_variable("mean", [4], initializer=tf.zeros_initializer(), trainable=False)
        if training:
            centre = tf.assign_sub(mean, 0.3 * (mean - tf.reduce_mean(net, 0)))
        net -= tf.stop_gradient(centre if training else mean)
    """,
    "averaged_moments": """
        moments = tf.nn.moments(net, [0])
        average = tf.train.ExponentialMovingAverage(0.5)

        def from_batch():
            with tf.control_dependencies([average.apply(moments)]):
                return [tf.identity(m) for m in moments]

        mean, variance = tf.cond(tf.constant(training), from_batch, lambda: [tf.identity(average.average(m)) for m in moments])
        net = tf.nn.batch_normalization(net, mean, variance, None, None, 0.01)
    """,
    "plain_variable": """
        gain = tf.Variable([0.9, 1.1, -0.8, 0.7]<<|, name="gain">>)
        net = tf.tanh(net * gain)
    """,
    "layer_norm": """
        net = <<tf.contrib.layers.layer_norm(net + [1.0, -1.0, 0.5, 0.0])|tf.keras.layers.LayerNormalization(epsilon=0.01)(net)|tf.nn.l2_normalize(net + 1.0, 1)>>
    """,
    "spectral_norm": """
        w, u = tf.get_variable("w", [4, 4]), tf.get_variable("u", [1, 4], trainable=False)
        v = tf.stop_gradient(tf.nn.l2_normalize(tf.matmul(u, w, transpose_b=True)))
        new_u = tf.stop_gradient(tf.nn.l2_normalize(tf.matmul(v, w)))
        with tf.control_dependencies([tf.assign(u, new_u)] if training else []):
            net = tf.matmul(net, w / tf.reduce_sum(tf.matmul(v, w) * new_u))
    """,
    "cond": """
        left, right = tf.get_variable("left", [4, 4]), tf.get_variable("right", [4])
        net = tf.cond(
            <<features["x"][0, 1] > 0|tf.equal(step % 2, 0)|step < 3>>,
            lambda: tf.tanh(tf.matmul(net, left)),
            lambda: net + right)
    """,
    "layer_in_cond": """
        net = tf.cond(features["x"][0, 2] > 0, lambda: tf.layers.dense(net, 4, tf.tanh), lambda: net)
    """,
    "case": """
        gain = tf.get_variable("gain", [4])
        net = tf.case(
            [(step < 2, lambda: net + gain), (step < 4, lambda: net * (1 + gain))],
            default=lambda: tf.tanh(net))
    """,
    "while_loop": """
        w = tf.get_variable("w", [4, 4])
        _, net = tf.while_loop(
            lambda i, net: i < <<2|features["length"][0]>>,
            lambda i, net: (i + 1, <<tf.tanh(tf.matmul(net, w))|net + 0.3 * tf.sin(tf.matmul(net, w))|tf.matmul(tf.cond(i < 1, lambda: net, lambda: tf.tanh(net)), w)>>),
            (0, net)<<|, maximum_iterations=2|, parallel_iterations=1>>)
    """,
    "map_fn": """
        gain = tf.get_variable("gain", [4])
        net = tf.map_fn(lambda row: row + gain * tf.nn.softmax(row), net)
    """,
    "custom_gradient": """
        halved = tf.custom_gradient(lambda x: (tf.identity(x), lambda dy: 0.5 * dy))
        net = <<halved(net)|0.7 * net + 0.3 * tf.stop_gradient(net)>>
    """,
    "float64": """
        wide = tf.layers.dense(tf.cast(net, tf.float64), 4, tf.tanh, trainable=False)
        net += tf.cast(wide, tf.float32)
    """,
}
# Each has its labels, its outputs, its losses and its metrics.
HEADS = {
    "regression": (
        'rng.randn(22, 2).astype("float32")',
        """
        output = tf.layers.dense(net, 2, kernel_initializer=seeded(SEED), name="head")
        predictions = {"output": output}
        """,
        "<<tf.losses.mean_squared_error(labels, output)|tf.losses.huber_loss(labels, output, delta=0.5)"
        "|tf.losses.absolute_difference(labels, output)|tf.reduce_mean(tf.square(output - labels))"
        '|tf.losses.mean_squared_error(labels, output, tf.nn.relu(features["x"][:, :1] + 1))'
        "|tf.keras.losses.<<Huber|MeanSquaredError|LogCosh>>()(labels, output)>>",
        "tf.metrics.<<mean_absolute_error|root_mean_squared_error|mean_squared_error>>(labels, output)",
    ),
    "classes": (
        'rng.randint(0, 3, 22).astype("int32")',
        """
        output = tf.layers.dense(net, 3, kernel_initializer=seeded(SEED), name="head")
        predictions = {"probabilities": tf.nn.softmax(output), "class": tf.argmax(output, 1)}
        """,
        "<<tf.losses.sparse_softmax_cross_entropy(labels, output)"
        "|tf.losses.softmax_cross_entropy(tf.one_hot(labels, 3), output, label_smoothing=0.1)"
        "|-tf.reduce_mean(tf.reduce_sum(tf.one_hot(labels, 3) * tf.nn.log_softmax(output), 1))"
        "|tf.reduce_mean(tf.keras.losses.sparse_categorical_crossentropy(labels, tf.nn.softmax(output)))>>",
        "tf.metrics.<<accuracy(labels, tf.argmax(output, 1))|mean_per_class_accuracy(labels, tf.argmax(output, 1), 3)>>",
    ),
    "binary": (
        'rng.randint(0, 2, (22, 1)).astype("float32")',
        """
        output = tf.layers.dense(net, 1, kernel_initializer=seeded(SEED), name="head")
        predictions = {"probability": tf.sigmoid(output)}
        """,
        "<<tf.losses.sigmoid_cross_entropy(labels, output)|tf.losses.log_loss(labels, tf.sigmoid(output))"
        "|tf.keras.losses.BinaryCrossentropy(from_logits=True)(labels, output)"
        "|tf.reduce_mean(tf.keras.losses.binary_crossentropy(labels, tf.sigmoid(output)))>>",
        "tf.metrics.<<auc(labels, tf.sigmoid(output), num_thresholds=10)|precision(labels, output > 0)|mean(output)>>",
    ),
}


def body(draws):
    """The code up to the head."""
    stems = draws.one_of([EMBEDDINGS] * 3 + [RECURRENCES] * 2 + [FEEDFORWARD] * 5)
    lines = [_scoped(draws, "stem", stems)]
    for number in range(draws.one_of([0, 1, 1] if stems is RECURRENCES else [1, 1, 2])):
        lines.append(_scoped(draws, f"block{number}", BLOCKS))
    return "\n".join(lines)


def _scoped(draws, name, table):
    header = draws.text(f'with tf.variable_scope("{name}", initializer=seeded(SEED)):')
    return under(header, draws.part(table))
