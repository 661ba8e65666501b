"""What an agent's file tools need, whatever the framework. None is imported here."""
