def own_class(thing: object) -> type:
    return getattr(type(thing), "_unprepared", type(thing))
