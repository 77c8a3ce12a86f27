from paceline.process import child_environment

__all__ = ["child_environment"]
