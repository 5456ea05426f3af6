"""The two model classes that take exact steps."""

from typing import cast

from tfweighted._compat import keras_objects
from tfweighted._compat.keras_objects import KerasClass
from tfweighted._training.exact_steps import ExactSteps


class Model(ExactSteps):
    """A Keras model, functional or subclassed, whose updates and losses are those of whole batches.

    `compile` also takes `micro_batches` and `padding_mask`. `loss`, `val_loss` and each output's
    loss are the true values over the epoch, whatever the batch size.

    >>> x = keras.Input([1])
    >>> model = tfw.keras.Model(x, keras.layers.Identity()(x))
    >>> model.compile("sgd", tfw.losses.MeanAbsoluteError(), micro_batches=2)
    >>> errors, weights = np.array([[1.0], [9.0], [2.0], [6.0]]), np.array([1, 0, 1, 1])
    >>> model.evaluate(errors, 0 * errors, batch_size=2, sample_weight=weights, verbose=0)
    3.0
    """

    def __init_subclass__(cls, **kwargs: object) -> None:
        # Exact steps belong under whatever another model class adds to Keras's.
        others = [
            x for x in cls.__bases__ if hasattr(x, "compile") and not issubclass(x, ExactSteps)
        ]
        if hasattr(cls, "_line") and any(cls._line.Model in x.__mro__[1:] for x in others):
            ours = [x for x in cls.__bases__ if issubclass(x, Model)]
            if not cls.__dict__.get("_is_twin") and ours:
                cls.__bases__ = (*(x for x in cls.__bases__ if x not in ours), *ours)
        super().__init_subclass__(**kwargs)

    def __init__(self, *args: object, **kwargs: object) -> None:
        if len(args) >= 2 or "outputs" in kwargs:
            cls: KerasClass = type(self)
            object.__setattr__(self, "__class__", functional_twin(cls))
        super().__init__(*args, **kwargs)


class Sequential(ExactSteps):
    """A Keras `Sequential` with the exact steps of `Model`.

    >>> model = tfw.keras.Sequential([keras.layers.Dense(1)])
    >>> model.compile("sgd", "mse", micro_batches=4)
    >>> sorted(model.fit(np.ones([6, 2]), np.ones(6), verbose=0).history)
    ['loss']
    """


def functional_twin(cls: KerasClass) -> type:
    """The functional twin of a model class.

    Keras would rewrite the class's bases instead, and so break every subclassed model of ours.
    """
    functional = keras_objects.functional_class(cls._line)
    if issubclass(cls, functional):
        return cls
    # Unlike a cache, the list of subclasses keeps no class alive.
    if twins := [x for x in cls.__subclasses__() if vars(x).get("_is_twin")]:
        return cast(type, twins[0])
    namespace: dict[str, object] = {"__module__": cls.__module__, "__doc__": cls.__doc__}
    if cls.__init__ is Model.__init__:
        namespace["__init__"] = vars(functional)["__init__"]

    namespace |= {"_is_twin": True, "__reduce__": lambda self: reduced_as(cls, self)}
    twin = type(cls.__name__, (cls, functional), namespace)
    package, _, name = cls._line.utils.get_registered_name(cls).rpartition(">")
    if package:
        # Keras saves both classes under this name, and loads the name as the last of them.
        for each in twin, cls:
            cls._line.utils.register_keras_serializable(package, name)(each)
    return twin


def reduced_as(cls: KerasClass, model: ExactSteps) -> tuple[object, ...]:
    """`__reduce__` for a model whose class goes by the name of `cls`, by which pickle finds it."""
    load, *rest = cls.__reduce__(model)
    return getattr(cls, load.__name__, load), *rest
